"""No chain of thought: the model generates the answer directly."""

from coconut_jax.methods.catalog import PublishedResult, register
from coconut_jax.methods.cot import RECIPES
from coconut_jax.methods.settings import Settings
from coconut_jax.methods.stage import Proofs, Stage
from coconut_jax.tokens.layout import Layout

# From Table 1 of Hao et al., 2024.
PUBLISHED_RESULTS = {
    "gsm8k_aug": PublishedResult(16.5, 2.2),
    "prontoqa": PublishedResult(93.8, 3.0),
    "prosqa": PublishedResult(76.7, 8.2),
}


@register(
    "no_cot", list_used_settings=lambda settings: (), recipes=RECIPES, published=PUBLISHED_RESULTS
)
def build_stages(settings: Settings, max_step_count: Proofs) -> list[Stage]:
    return [Stage(lambda level, steps: Layout(dropped=steps))]
