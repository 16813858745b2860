"""No chain of thought: the model generates the answer directly."""

from coconut_jax.methods.catalog import register
from coconut_jax.methods.cot import RECIPES
from coconut_jax.methods.settings import Settings
from coconut_jax.methods.stage import Proofs, Stage
from coconut_jax.tokens.layout import Layout


@register("no_cot", list_used_settings=lambda settings: (), recipes=RECIPES)
def build_stages(settings: Settings, max_step_count: Proofs) -> list[Stage]:
    return [Stage(lambda level, steps: Layout(dropped=steps))]
