"""The benchmark's baseline for GRPO with singular value perturbation, on GPT-2 in PyTorch."""

import copy
import functools
import math
from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from coconut_jax.methods.settings import Settings
from coconut_jax.rl import grpo
from coconut_jax.rl.algorithms import DEFAULT_CLIP_RANGE
from coconut_jax.tokens.layout import Row
from coconut_jax.tools.bench.torch_coconut import KeyValueState, TorchCoconut


class TorchPolicyTrainer:
    """Trains the value matrices of `model`. Every reply has `max_new_tokens` tokens.

    Its rewards are random, and so every group is mixed, as in `rl.make_workload`.
    """

    def __init__(self, model: TorchCoconut, settings: Settings) -> None:
        options, token_count = grpo.Options(**settings.options), settings.max_new_tokens
        self.policy = model.eval().requires_grad_(False)
        self.reference, self.options, self.token_count = copy.deepcopy(model), options, token_count
        self.width = model.head.weight.shape[1]
        self.matrices = [layer.attn.c_attn.weight.requires_grad_() for layer in model.body.h]
        self.factors = []
        for matrix in self.matrices:
            left, singular_values, right = torch.linalg.svd(matrix.detach()[:, -self.width :])
            self.factors.append((left * singular_values, right))
        rate = grpo.PAPER_RECIPE["learning_rate"]
        self.optimizer = torch.optim.AdamW(self.matrices, rate, weight_decay=0, fused=True)

    def run_iteration(self, questions: Sequence[Row]) -> float:
        options, device = self.options, self.matrices[0].device
        rows = [row for row in questions for _ in range(options.group_size)]
        noise = torch.randn(len(self.matrices), len(rows), 1, self.width, device=device)
        scales = grpo.PRETRAINED_SCALES["svp"] * noise
        tokens = self.sample_tokens(rows, scales)
        rewards = torch.rand(math.ceil(options.kept_share * len(questions)), options.group_size)
        advantages = (rewards - rewards.mean(1, keepdim=True)).reshape(-1, 1).to(device)
        kept = rows[: len(advantages)], scales[:, : len(advantages)], tokens[: len(advantages)]
        with torch.no_grad():
            reference_log_probs = self.compute_log_probs(self.reference, *kept)
        for update in range(options.updates_per_batch):
            log_probs = self.compute_log_probs(self.policy, *kept)
            if update == 0:
                old_log_probs = log_probs.detach()
            ratios, log_ratios = (log_probs - old_log_probs).exp(), reference_log_probs - log_probs
            clipped = ratios.clamp(1 - DEFAULT_CLIP_RANGE, 1 + DEFAULT_CLIP_RANGE)
            loss = -torch.min(ratios * advantages, clipped * advantages).sum(1).mean()
            loss = loss + options.kl_weight * (log_ratios.expm1() - log_ratios).mean()
            self.optimizer.zero_grad()
            loss.backward()
            for matrix in self.matrices:
                matrix.grad[:, : -self.width] = 0
            torch.nn.utils.clip_grad_norm_(self.matrices, 1.0)
            self.optimizer.step()
            torch.clear_autocast_cache()  # It holds casts of the matrices before the step.
        return float(loss.item())  # Waits for the device.

    @torch.no_grad()
    def sample_tokens(self, rows: Sequence[Row], scales: Tensor) -> Int[Tensor, "batch token"]:
        model, tokens = self.policy, list[Tensor]()
        state, last_thought = self._run_perturbed_thoughts(model, rows, scales)
        suffix = model.embed(model.pad_to_tensor([row.suffix for row in rows]))
        hidden = state.forward_text(last_thought, suffix)
        for _ in range(self.token_count):
            hidden = state.forward(model.embed(tokens[-1])) if tokens else hidden
            tokens.append(torch.multinomial(model.head(hidden[:, -1]).float().softmax(-1), 1))
        torch.clear_autocast_cache()  # Casts made without a gradient must not be reused with one.
        return torch.cat(tokens, 1)

    def compute_log_probs(
        self, model: TorchCoconut, rows: Sequence[Row], scales: Tensor, tokens: Tensor
    ) -> Float[Tensor, "batch token"]:
        state, last_thought = self._run_perturbed_thoughts(model, rows, scales)
        text = torch.cat([model.pad_to_tensor([row.suffix for row in rows]), tokens[:, :-1]], 1)
        logits = model.head(state.forward_text(last_thought, model.embed(text))).float()
        return logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]

    def _run_perturbed_thoughts(
        self, model: TorchCoconut, rows: Sequence[Row], scales: Float[Tensor, "layer batch 1 width"]
    ) -> tuple[KeyValueState, Tensor]:
        def add_value_noise(index: int, _: object, inputs: tuple[Tensor], output: Tensor) -> Tensor:
            left, right = self.factors[index]
            output[..., -self.width :] += (inputs[0] @ left * scales[index]) @ right
            return output

        hooks = [
            layer.attn.c_attn.register_forward_hook(functools.partial(add_value_noise, index))
            for index, layer in enumerate(model.body.h)
        ]
        result = model.run_thoughts(rows)
        for hook in hooks:
            hook.remove()
        return result
