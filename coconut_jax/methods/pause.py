"""Pause tokens (Goyal et al., 2023): copies of one learned token, and then the answer."""

import dataclasses
from typing import Any, ClassVar

import jax.numpy as jnp

from coconut_jax.methods.catalog import PublishedResult, register
from coconut_jax.methods.settings import MAX_THOUGHTS, Settings
from coconut_jax.methods.stage import Proofs, Stage
from coconut_jax.model.transformer import Params, Transformer
from coconut_jax.runtime.flags import require_in_range
from coconut_jax.thinking.context import ExampleSeeds, Patch, Thoughts
from coconut_jax.thinking.parallel import think_in_parallel
from coconut_jax.thinking.rollout import Rollout
from coconut_jax.thinking.thinker import Thinker
from coconut_jax.tokens.batching import Prompt
from coconut_jax.tokens.layout import Layout

# From Table 1 of Hao et al., 2024.
PUBLISHED_RESULTS = {
    "gsm8k_aug": PublishedResult(16.4),
    "prontoqa": PublishedResult(77.7),
    "prosqa": PublishedResult(75.9),
}


@dataclasses.dataclass(frozen=True)
class Options:
    pauses: int = 6
    """The number of pause tokens."""

    def __post_init__(self) -> None:
        require_in_range("pauses", self.pauses, 1, MAX_THOUGHTS)


@register(
    "pause", options=Options, list_used_settings=lambda settings: (), published=PUBLISHED_RESULTS
)
def build_stages(settings: Settings, max_step_count: Proofs, options: Options) -> list[Stage]:
    return [Stage(lambda level, steps: Layout(steps, thoughts=options.pauses), PauseThinker())]


@dataclasses.dataclass(frozen=True)
class PauseThinker(Thinker):
    """Uses the embedding of <|latent|> as the input at every thought position."""

    feeds_back: ClassVar[bool] = False
    is_plain_without_thoughts = True

    def think(
        self,
        model: Transformer,
        params: Params,
        prompt: Prompt,
        seeds: ExampleSeeds = None,
        patch: Patch | None = None,
    ) -> Rollout:
        model = model.with_params(self.get_backbone_params(params))
        return think_in_parallel(model, prompt, embed_pauses(model, prompt), seeds, patch)

    def get_export_config(self, params: Params, latent: int) -> dict[str, Any]:
        return {"pause": latent}


def embed_pauses(model: Transformer, prompt: Prompt) -> Thoughts:
    return model.embed(jnp.broadcast_to(prompt.latent[:, None], prompt.thinks.shape))
