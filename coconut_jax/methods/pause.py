"""Pause tokens (Goyal et al., 2023): copies of one learned token, and then the answer."""

import dataclasses
from typing import Annotated

import jax.numpy as jnp

from coconut_jax.methods.catalog import register
from coconut_jax.methods.settings import MAX_THOUGHTS, Settings
from coconut_jax.methods.stage import Proofs, Stage
from coconut_jax.model.transformer import Params, Transformer
from coconut_jax.runtime.flags import Range
from coconut_jax.thinking.context import ExampleSeeds, Patch, Thoughts
from coconut_jax.thinking.parallel import think_in_parallel
from coconut_jax.thinking.rollout import Prefill, Rollout, prefill_question
from coconut_jax.thinking.thinker import Thinker
from coconut_jax.tokens.batching import Prompt
from coconut_jax.tokens.layout import Layout


@dataclasses.dataclass(frozen=True)
class Options:
    pauses: Annotated[int, Range(1, MAX_THOUGHTS)] = 6
    """The number of pause tokens."""


@register("pause", options=Options, list_used_settings=lambda settings: ())
def build_stages(settings: Settings, max_step_count: Proofs, options: Options) -> list[Stage]:
    return [Stage(lambda level, steps: Layout(steps, thoughts=options.pauses), PauseThinker())]


@dataclasses.dataclass(frozen=True, kw_only=True)
class PauseThinker(Thinker):
    """Uses the embedding of <|latent|> as the input at every thought position, in one pass."""

    iterations: int = 0  # How many times all thoughts are then recomputed in parallel.

    is_plain_without_thoughts = True

    @property
    def feeds_back(self) -> bool:  # type: ignore[override]  # Here it depends on a field.
        return self.iterations > 0

    def create_thoughts(
        self, model: Transformer, prompt: Prompt, question: Prefill, seeds: ExampleSeeds
    ) -> Thoughts:
        """Returns the thoughts before the first iteration. `model` is bound to its weights."""
        return model.embed(jnp.broadcast_to(prompt.latent[:, None], prompt.thinks.shape))

    def think(
        self,
        model: Transformer,
        params: Params,
        prompt: Prompt,
        seeds: ExampleSeeds = None,
        patch: Patch | None = None,
    ) -> Rollout:
        model = model.with_params(self.get_backbone_params(params))
        question = prefill_question(model, prompt, seeds)
        thoughts = self.create_thoughts(model, prompt, question, seeds)
        return think_in_parallel(model, prompt, thoughts, seeds, patch, self.iterations, question)
