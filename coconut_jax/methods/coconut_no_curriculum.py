"""An ablation: trains only Coconut's last stage, from the first update on."""

import dataclasses

from coconut_jax.methods.catalog import PublishedResult, register
from coconut_jax.methods.coconut import coconut_stages, list_curriculum_settings
from coconut_jax.methods.settings import Settings
from coconut_jax.methods.stage import Proofs, Stage

# From Table 1 of Hao et al., 2024.
PUBLISHED_RESULTS = {
    "gsm8k_aug": PublishedResult(14.4),
    "prontoqa": PublishedResult(52.4),
    "prosqa": PublishedResult(76.1),
}


def list_used_settings(settings: Settings) -> frozenset[str]:
    schedule_settings = {
        "epochs_per_stage",
        "cot_epochs",
        "advance_at",
        "stage_mixing",
        "mix_first_stage",
    }
    return list_curriculum_settings(settings) - schedule_settings - {"all_stages", "answer_warmup"}


@register(
    "coconut_no_curriculum", list_used_settings=list_used_settings, published=PUBLISHED_RESULTS
)
def build_stages(settings: Settings, max_step_count: Proofs) -> list[Stage]:
    settings = dataclasses.replace(settings, all_stages=False)
    return [
        dataclasses.replace(coconut_stages(settings, max_step_count)[-1], is_curriculum_stage=False)
    ]
