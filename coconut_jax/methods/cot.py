"""Chain of thought: the model generates every step, and then the answer."""

from coconut_jax.methods.catalog import register
from coconut_jax.methods.settings import Settings
from coconut_jax.methods.stage import Proofs, Stage
from coconut_jax.thinking.thinker import COCONUT, Thinker
from coconut_jax.tokens.layout import Layout

# The authors' args/gsm_cot.yaml. Coconut's 28 epochs include its CoT stage.
RECIPES = {"paper/gsm8k": {"epochs": 25}}
COT_LAYOUT = Layout()


@register("cot", list_used_settings=lambda settings: (), recipes=RECIPES)
def build_stages(settings: Settings, max_step_count: Proofs) -> list[Stage]:
    return [Stage(lambda level, steps: COT_LAYOUT)]


def create_cot_stage(epochs: int, thinker: Thinker = COCONUT, layout: Layout = COT_LAYOUT) -> Stage:
    """Returns a method's initial CoT stage, which a `cot` run passed as `init_from` replaces."""
    return Stage(lambda level, steps: layout, thinker, epochs, cot=True)
