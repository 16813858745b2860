"""An ablation: trains only Coconut's last stage, from the first update on."""

import dataclasses

from coconut_jax.methods.catalog import register
from coconut_jax.methods.coconut import create_level_stages, list_level_settings
from coconut_jax.methods.settings import SCHEDULE_SETTINGS, Settings
from coconut_jax.methods.stage import Proofs, Stage


def list_used_settings(settings: Settings) -> frozenset[str]:
    return list_level_settings(settings) - SCHEDULE_SETTINGS - {"cot_epochs"}


@register("coconut_no_curriculum", list_used_settings=list_used_settings)
def build_stages(settings: Settings, max_step_count: Proofs) -> list[Stage]:
    last_stage = create_level_stages(settings, max_step_count)[-1]
    return [dataclasses.replace(last_stage, is_curriculum_stage=False)]
