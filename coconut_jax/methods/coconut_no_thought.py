"""An ablation: Coconut's curriculum drops the steps, and adds no thoughts."""

import dataclasses

from coconut_jax.methods.catalog import register
from coconut_jax.methods.coconut import (
    coconut_layout,
    create_level_stages,
    list_level_settings,
    start_with_cot,
)
from coconut_jax.methods.settings import Settings
from coconut_jax.methods.stage import Proofs, Stage
from coconut_jax.tokens.layout import Layout


def list_used_settings(settings: Settings) -> frozenset[str]:
    return list_level_settings(settings) - {"thoughts_per_step", "pad_thoughts"}


@register("coconut_no_thought", list_used_settings=list_used_settings)
def build_stages(settings: Settings, max_step_count: Proofs) -> list[Stage]:
    stages = create_level_stages(settings, max_step_count, layout=create_layout)
    return start_with_cot(settings, stages)


def create_layout(settings: Settings, level: int, steps: int) -> Layout:
    return dataclasses.replace(coconut_layout(settings, level, steps), thoughts=0, markers=False)
