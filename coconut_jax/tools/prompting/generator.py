"""Generates the completions of calls. The common prefix of a batch's prompts is prefilled once."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, UInt32

from coconut_jax.inference.batches import Batching, get_jitted_function, map_rows
from coconut_jax.inference.decode import Choice, DecodeState, Logits, StopCriteria, generate_tokens
from coconut_jax.inference.sampling import derive_seeds, sample_tokens
from coconut_jax.model import factory
from coconut_jax.model.attention import MASKED_POSITION, Cache
from coconut_jax.model.dropout import fold_in
from coconut_jax.model.ops.layer_call import transpose_matrices
from coconut_jax.model.transformer import Params, Transformer
from coconut_jax.model.weights.backbone import Backbone
from coconut_jax.runtime import sharding
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.thinking.rollout import prefill_question
from coconut_jax.thinking.thinker import COCONUT, Thinker
from coconut_jax.tokens.batching import Prompt, Shape, Tensor, make_prompt
from coconut_jax.tokens.layout import Row
from coconut_jax.tools.prompting import chat
from coconut_jax.tools.prompting.calls import Call, Completion, SoftThinking
from coconut_jax.tools.prompting.soft_decoding import END_MARK, choose_soft_token

TOP_K = 40
# A shared prefix is padded to a multiple of this many tokens. It is prefilled separately only if
# it has at least a quarter of this length.
PREFIX_BLOCK_SIZE = 128


class SharedInputs(NamedTuple):
    """The inputs that are the same for all rows of a batch."""

    params: Params
    prefix_cache: Cache | None
    stop_table: Int[Tensor, "state token"]


class GenerationOptions(NamedTuple):
    stop_criteria: StopCriteria
    samples: int = 1
    temperature: float = 0.0
    max_stop_length: int = 0  # The length of the longest stop string, in characters.
    soft_thinking: SoftThinking | None = None
    end_mark: int = -1  # The token that ends soft thinking.


class TextGenerator:
    """Generates text with a pretrained model. Create and call it inside `devices.use_mesh`.

    Args:
        end_tokens: The token ids that end a text, in addition to the tokenizer's EOS token.
        enable_thinking: The value of the chat template's `enable_thinking` option.
    """

    def __init__(
        self,
        backbone: Backbone,
        dtype: str,
        seed: int = 0,
        end_tokens: tuple[int, ...] = (),
        enable_thinking: bool = False,
    ) -> None:
        if enable_thinking and "enable_thinking" not in str(
            backbone.tokenizer.backend.chat_template
        ):
            raise CoconutError(
                "This model's chat template has no --enable_thinking option. Remove the flag."
            )
        self._end_tokens = tuple(sorted({backbone.tokenizer.eos, *end_tokens}))
        self._tokenize = functools.partial(
            chat.tokenize_call, backbone.tokenizer, enable_thinking=enable_thinking
        )
        model = factory.make_model(backbone.architecture, dtype).with_unrolled_layers()
        is_transposed = model.backend.uses_cpu_matmuls
        backend = dataclasses.replace(model.backend, has_transposed_weights=is_transposed)
        self.model = model.clone(backend=backend)
        params = transpose_matrices(backbone.params) if is_transposed else backbone.params
        self.params = model.prepare_params(sharding.shard_params(params))
        self.tokenizer, self.seed = backbone.tokenizer, seed
        # The tokens and the KV cache of the most recent shared prefix.
        self._shared_prefix: tuple[list[int], Cache | None] = [], None

    def __call__(self, calls: Sequence[Call]) -> list[Completion]:
        """Completes `calls`, which may differ only in `request` and `reply_prefix`."""
        tokenizer, call = self.tokenizer, calls[0]
        prompts = list(map(self._tokenize, calls))
        stops = chat.get_stop_strings(tokenizer, call)
        max_prompt_length = self.model.architecture.context - call.limit
        fitting_indices = [i for i, p in enumerate(prompts) if len(p) <= max_prompt_length]
        completions = [Completion([], 0, len(prompt), 0.0) for prompt in prompts]
        if not fitting_indices:
            return completions
        stop_criteria = StopCriteria(
            self._end_tokens, call.limit, suppressed_token_ids=tuple(tokenizer.added_ids)
        )
        options = GenerationOptions(
            stop_criteria,
            call.samples,
            call.temperature,
            max(map(len, stops), default=0),
            call.soft_thinking,
            tokenizer.ids.get(END_MARK, tokenizer.eos),
        )
        few_shot_tokens = self._tokenize(call._replace(request="", reply_prefix=""))
        generated, seconds = self.generate_tokens(
            [prompts[i] for i in fitting_indices], options, stops, few_shot_tokens
        )
        for i, samples in zip(fitting_indices, generated, strict=True):
            texts = [self._decode_text(tokens, stops) for tokens in samples]
            token_count, mean_seconds = int((samples >= 0).sum()), seconds / len(fitting_indices)
            completions[i] = Completion(texts, token_count, len(prompts[i]), mean_seconds)
        return completions

    def generate_tokens(
        self,
        prompts: Sequence[list[int]],
        options: GenerationOptions,
        stops: tuple[str, ...] = (),
        shared_tokens: Sequence[int] = (),
    ) -> tuple[Int[np.ndarray, "prompt sample limit"], float]:
        """Returns the tokens generated for `prompts`, and the elapsed seconds.

        The longest prefix of `shared_tokens` that all `prompts` start with is prefilled once.
        """
        columns = zip(shared_tokens, *(prompt[:-1] for prompt in prompts), strict=False)
        prefix = [ids[0] for ids in itertools.takewhile(lambda ids: len(set(ids)) == 1, columns)]
        prefix = prefix if len(prefix) >= PREFIX_BLOCK_SIZE // 4 else []
        if prefix != self._shared_prefix[0]:
            self._shared_prefix = prefix, self._prefill_prefix(prefix) if prefix else None
        shared_inputs = SharedInputs(
            self.params, self._shared_prefix[1], chat.build_stop_table(self.tokenizer, stops)
        )
        # These prompts have no `<bot>` token, so a 0 fills its position at the end of each row.
        rows = [Row([*prompt[len(prefix) :], 0], 0, [], []) for prompt in prompts]
        unfused_backend = dataclasses.replace(self.model.backend, fused_attention=None)
        model = self.model.clone(backend=unfused_backend) if prefix else self.model
        batching = Batching(bucket_shapes=True, samples=options.samples)
        seeds = derive_seeds(prompts, self.seed)
        return map_rows(
            _generate_samples,
            model,
            COCONUT,
            options,
            shared_inputs,
            rows,
            seeds,
            new_token_count=options.stop_criteria.limit,
            batching=batching,
        )

    def _decode_text(self, tokens: Int[np.ndarray, " limit"], stops: tuple[str, ...]) -> str:
        text = self.tokenizer.decode(t for t in tokens if t not in (-1, *self._end_tokens))
        return text[: min([text.find(stop) for stop in stops if stop in text], default=None)]

    def _prefill_prefix(self, tokens: list[int]) -> Cache:
        length = -(-len(tokens) // PREFIX_BLOCK_SIZE) * PREFIX_BLOCK_SIZE
        prompt = make_prompt([Row([*tokens, 0], 0, [], [])], Shape(length, 0, 0, length, 0))
        compute_cache = get_jitted_function(_compute_prefix_cache)
        return compute_cache(self.model, COCONUT, None, self.params, prompt)


def _compute_prefix_cache(
    model: Transformer, _: Thinker, __: None, params: Params, prompt: Prompt
) -> Cache:
    return prefill_question(model.with_params(params), prompt).cache


def _generate_samples(
    model: Transformer,
    _: Thinker,
    options: GenerationOptions,
    shared_inputs: SharedInputs,
    prompt: Prompt,
    suffix: Array,
    seeds: UInt32[Array, " batch"],
) -> Int[Array, "batch sample limit"]:
    """Prefills `prompt` once, and decodes `options.samples` continuations of each row."""
    model = model.with_params(shared_inputs.params)
    hidden, cache = prefill_question(model, prompt, prefix=shared_inputs.prefix_cache)[:2]
    last_hidden = jnp.take_along_axis(hidden, prompt.length[:, None, None] - 1, axis=1)[:, 0]
    position = jnp.where(cache.positions < MASKED_POSITION, cache.positions, 0).max(1) + 1
    caches = (shared_inputs.prefix_cache, cache) if shared_inputs.prefix_cache else (cache,)

    def generate_sample(sample_index: Array) -> Int[Array, "batch limit"]:
        def choose_token(logits: Logits, state: DecodeState) -> Choice:
            choice, stop_state = Choice(logits.argmax(-1)), jnp.ones_like(position)
            rng_keys = fold_in(fold_in(seeds, sample_index), state.length)
            if options.soft_thinking:
                choice = choose_soft_token(
                    model, options.soft_thinking, options.end_mark, logits, state.carry, rng_keys
                )
            token = choice.tokens
            if options.temperature:
                top_logits, top_tokens = jax.lax.top_k(logits, TOP_K)
                temperatures = jnp.full(len(logits), options.temperature)
                sampled_indices = sample_tokens(top_logits, temperatures, rng_keys)
                token = jnp.take_along_axis(top_tokens, sampled_indices[:, None], axis=1)[:, 0]
            # A stop string spans at most as many tokens as it has characters.
            for offset in range(options.max_stop_length, 0, -1):
                past_token = state.tokens[:, state.length - offset]
                next_state = shared_inputs.stop_table[stop_state, past_token]
                stop_state = jnp.where(offset <= state.length, next_state, stop_state)
            return choice._replace(tokens=jnp.where(stop_state == chat.STOPPED_STATE, -1, token))

        return generate_tokens(
            model, caches, last_hidden, position, options.stop_criteria, choose_token, ("sample",)
        ).tokens

    return jax.vmap(generate_sample, out_axes=1, axis_name="sample")(jnp.arange(options.samples))
