"""Chain of thought: the model generates every step, and then the answer."""

from coconut_jax.methods.catalog import PublishedResult, register
from coconut_jax.methods.settings import Settings
from coconut_jax.methods.stage import Proofs, Stage
from coconut_jax.tokens.layout import Layout

# From Table 1 of Hao et al., 2024.
PUBLISHED_RESULTS = {
    "gsm8k_aug": PublishedResult(42.9, 25.0),
    "prontoqa": PublishedResult(98.8, 92.5),
    "prosqa": PublishedResult(77.5, 49.4),
}
# The authors' args/gsm_cot.yaml. Coconut's 28 epochs include its CoT stage.
RECIPES = {"paper/gsm8k": {"epochs": 25}}


@register(
    "cot", list_used_settings=lambda settings: (), recipes=RECIPES, published=PUBLISHED_RESULTS
)
def build_stages(settings: Settings, max_step_count: Proofs) -> list[Stage]:
    return [Stage(lambda level, steps: Layout())]
