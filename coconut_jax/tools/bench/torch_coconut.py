"""The benchmark's baseline: Coconut in PyTorch, on top of Hugging Face's models.

Each batch is right-padded to its own longest row, so the prefill of the question needs no mask and
can use flash attention. Later forward passes use the KV cache. Logits are computed only at the
positions that count in the loss.
"""

import inspect
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import transformers
from jaxtyping import Bool, Float, Int
from torch import Tensor

from coconut_jax.tokens.batching import pad_sequences
from coconut_jax.tokens.layout import Row
from coconut_jax.tokens.tokenizer import Tokenizer


class TorchCoconut(torch.nn.Module):
    """Coconut on the Hugging Face model that is saved in `model_directory`."""

    def __init__(self, model_directory: Path) -> None:
        super().__init__()
        config = transformers.AutoConfig.from_pretrained(model_directory)
        if getattr(config, "activation_function", None) == "gelu_new":
            config.activation_function = "gelu_pytorch_tanh"  # The same function, in one kernel.
        model = transformers.AutoModelForCausalLM.from_pretrained(
            model_directory, config=config, attn_implementation="sdpa", dtype=torch.float32
        )
        tokenizer = Tokenizer.load(model_directory)
        model.resize_token_embeddings(max(len(tokenizer), config.vocab_size), mean_resizing=False)
        self.body, self.head = model.base_model, model.lm_head
        # The name of the KV cache parameter depends on the model and the version of transformers.
        parameters = inspect.signature(self.body.forward).parameters
        self.cache_argument = "cache" if "cache" in parameters else "past_key_values"
        self.embed = model.get_input_embeddings()
        for table in (self.embed.weight.data, self.head.weight.data):
            table[list(tokenizer.added_ids)] = table[tokenizer.encode(["<<"])[0][0]].clone()

    def to_device(self, values: Sequence[int] | np.ndarray) -> Tensor:
        device = self.head.weight.device
        return torch.as_tensor(values, dtype=torch.long).to(device, non_blocking=True)

    def pad_to_tensor(self, sequences: Sequence[list[int]]) -> Int[Tensor, "batch length"]:
        return self.to_device(pad_sequences(sequences, max(map(len, sequences))))

    def compute_loss(self, rows: Sequence[Row]) -> Float[Tensor, ""]:
        """Returns the mean cross-entropy of the targets of `rows`, which must have markers."""
        state, last_hidden = self.run_thoughts(rows)
        text = self.pad_to_tensor([row.suffix + row.target for row in rows])
        hidden = state.forward_text(last_hidden, self.embed(text[:, :-1]))
        loss_mask = pad_sequences([[1] * len(row.target) for row in rows], text.shape[1] - 1)
        loss_indices = self.to_device(np.flatnonzero(loss_mask))
        logits = self.head(hidden.flatten(0, 1)[loss_indices]).float()
        return torch.nn.functional.cross_entropy(logits, text[:, 1:].flatten()[loss_indices])

    @torch.inference_mode()
    def decode(self, rows: Sequence[Row], token_count: int) -> list[list[int]]:
        """Returns `token_count` greedily decoded tokens for each of `rows`."""
        state, last_hidden = self.run_thoughts(rows)
        if rows[0].suffix:
            suffix = self.embed(self.pad_to_tensor([row.suffix for row in rows]))
            last_hidden = state.forward_text(last_hidden, suffix)[:, -1]
        tokens = [self.head(last_hidden).argmax(-1)]
        while len(tokens) < token_count:
            hidden = state.forward(self.embed(tokens[-1])[:, None])
            tokens.append(self.head(hidden[:, 0]).argmax(-1))
        return list(torch.stack(tokens, 1).tolist())

    def run_thoughts(
        self, rows: Sequence[Row]
    ) -> tuple["KeyValueState", Float[Tensor, "batch width"]]:
        """Runs the prompts of `rows`, and all their thoughts except the last, through the model.

        Returns the KV cache and each row's last hidden state, which is its last thought. That
        thought is fed to the model together with the text, in `KeyValueState.forward_text`.
        """
        prompt = self.pad_to_tensor([row.prompt for row in rows])
        lengths = self.to_device([len(row.prompt) for row in rows])
        cache = transformers.DynamicCache()
        output = self.body(prompt, use_cache=True, **{self.cache_argument: cache})
        row_indices = torch.arange(len(rows), device=prompt.device)
        last_hidden = output.last_hidden_state[row_indices, lengths - 1]
        mask = torch.arange(prompt.shape[1], device=prompt.device) < lengths[:, None]
        state = KeyValueState(self, cache, mask, rows)
        for thought_index in range(1, state.max_thought_count):
            thought_mask = (state.thought_counts > thought_index)[:, None]
            next_hidden = state.forward(last_hidden[:, None], thought_mask)[:, 0]
            last_hidden = torch.where(thought_mask, next_hidden, last_hidden)
        return state, last_hidden


class KeyValueState:
    """A KV cache, with an attention mask that is False at its padding positions."""

    def __init__(
        self,
        model: TorchCoconut,
        cache: transformers.Cache,
        mask: Bool[Tensor, "batch length"],
        rows: Sequence[Row],
    ) -> None:
        self.body, self.cache_argument = model.body, model.cache_argument
        self.cache, self.mask = cache, mask
        self.max_thought_count = max(row.thoughts for row in rows)
        self.thought_counts = model.to_device([row.thoughts for row in rows])

    def forward(
        self,
        inputs: Float[Tensor, "batch new width"],
        mask: Bool[Tensor, "batch new"] | None = None,
    ) -> Float[Tensor, "batch new width"]:
        """Returns the hidden states for the embeddings `inputs`, and appends them to the cache.

        `mask` is False where `inputs` is padding. By default, there is no padding.
        """
        if mask is None:
            mask = self.mask.new_ones(inputs.shape[:2])
        self.mask = torch.cat([self.mask, mask], 1)
        output = self.body(
            inputs_embeds=inputs,
            attention_mask=self.mask,
            position_ids=self.mask.cumsum(1)[:, -inputs.shape[1] :] - 1,
            use_cache=True,
            **{self.cache_argument: self.cache},
        )
        hidden: Tensor = output.last_hidden_state
        return hidden

    def forward_text(
        self, last_hidden: Float[Tensor, "batch width"], text: Float[Tensor, "batch text width"]
    ) -> Float[Tensor, "batch text width"]:
        """Returns the hidden states of `text`. In rows with thoughts, `last_hidden` precedes it."""
        if not self.max_thought_count:
            return self.forward(text)
        has_thoughts = (self.thought_counts > 0)[:, None]
        mask = torch.cat([has_thoughts, self.mask.new_ones(text.shape[:2])], 1)
        return self.forward(torch.cat([last_hidden[:, None], text], 1), mask)[:, 1:]
