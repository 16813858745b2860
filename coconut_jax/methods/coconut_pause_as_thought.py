"""An ablation: Coconut's curriculum, with a learned pause token instead of each thought."""

from coconut_jax.methods.catalog import register
from coconut_jax.methods.coconut import coconut_stages, list_curriculum_settings
from coconut_jax.methods.pause import PauseThinker
from coconut_jax.methods.settings import Settings
from coconut_jax.methods.stage import Proofs, Stage


@register("coconut_pause_as_thought", list_used_settings=list_curriculum_settings)
def build_stages(settings: Settings, max_step_count: Proofs) -> list[Stage]:
    return coconut_stages(settings, max_step_count, PauseThinker())
