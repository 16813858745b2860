"""GRPO (Shao et al., 2024) over thoughts, with the exploration of Shin et al., 2026.

It continues a run or a pretrained model: the policy. This file has the options and the recipes.
"""

import dataclasses
from typing import Annotated, Any, Literal

from coconut_jax.methods.catalog import find_method, register
from coconut_jax.methods.settings import Settings, SourceRun
from coconut_jax.methods.stage import Proofs, Stage
from coconut_jax.rl.algorithms import ADVANTAGES, OBJECTIVES
from coconut_jax.rl.exploration import DensityThinker, Exploration, ExploringThinker
from coconut_jax.rl.rewards import REWARDS
from coconut_jax.rl.step import PolicyUpdate
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.runtime.flags import Range, require_in_range
from coconut_jax.thinking.thinker import Thinker
from coconut_jax.tokens.layout import Layout

# The values for svp and dropout are those of Shin et al., for GPT-2.
PRETRAINED_SCALES = {"svp": 0.6, "dropout": 0.2, "noise": 0.1, "text": 0.0}
# A small model has little redundancy: with svp at 0.6, its rollouts are near chance.
SCRATCH_SCALES = {"svp": 0.03, "dropout": 0.01, "noise": 0.03, "text": 0.0}

COMMON_RECIPE: dict[str, Any] = {
    "weight_decay": 0.0,
    "clip_norm": 1.0,
    "max_new_tokens": 16,
    "closing_epochs": None,
    "easy_epochs": 0,
}
PAPER_RECIPE = COMMON_RECIPE | {"batch_size": 64, "learning_rate": 6e-5, "epochs": 15}
SCRATCH_RECIPE = COMMON_RECIPE | {
    "trained_weights": "all",
    "group_size": 8,
    "updates_per_batch": 1,
    "batch_size": 32,
    "learning_rate": 2e-4,
    "warmup": 10,
    "cooldown": 0.5,
    "epochs": 1,
    "max_new_tokens": 6,
}
# For a policy whose thoughts have a density, as in CoLaR's code.
DENSITY_RECIPE = {
    "trained_weights": "all",
    "group_size": 8,
    "kept_share": 1.0,
    "drop_equal_groups": False,
    "updates_per_batch": 1,
    "kl_weight": 0.0,
    "advantage": "grpo",
    "objective": "grpo",
}
# Under tiny, such small minibatches are slower and lower the reward, so a batch is one step.
DENSITY_PAPER_RECIPE = {"learning_rate": 1e-6, "minibatch_size": 8}


@dataclasses.dataclass(frozen=True)
class Options:
    exploration: Exploration = "svp"
    """What differs within a group. For a stochastic thinker, text."""
    exploration_scale: float | None = None
    """The deviation or rate. For svp, the default is 0.6, or 0.03 under tiny and small."""
    group_size: Annotated[int, Range(2, 1024)] = 32
    """Rollouts for each of the batch_size questions. Under tiny and small, 8."""
    kept_share: Annotated[float, Range(0.01, 1)] = 0.5
    """At most this share of a batch's groups is trained on. For a colar policy, 1."""
    drop_equal_groups: bool = True
    """Train only on groups with unequal rewards. For a colar policy, false."""
    minibatch_size: Annotated[int | None, Range(1)] = None
    """The rollouts in one optimizer step. By default, all. For colar under paper, 8."""
    updates_per_batch: Annotated[int, Range(1, 100)] = 2
    """Optimizer steps on each minibatch of rollouts. Under tiny and small, 1."""
    clip_range: Annotated[float | None, Range(0, 10)] = None
    """How far below 1 the probability ratio is clipped. By default 0.2, or 0.0003 for gspo."""
    kl_weight: Annotated[float, Range(0, 1e6)] = 0.02
    """The weight of the KL divergence from the initial model."""
    kl_reduction: Literal["group", "batch"] = "group"
    """The tokens that the KL term is averaged over first."""
    trained_weights: Literal["values", "all"] = "values"
    """The weights that train. Under tiny and small, all. With LoRA, the adapters train."""
    advantage: str = "dr_grpo"
    """dr_grpo | grpo | rloo, or one that --method_file registers. For a colar policy, grpo."""
    objective: str = "dr_grpo"
    """dr_grpo | grpo | gspo | dapo, or one that --method_file registers. For colar, grpo."""
    reward: str = "correct"
    """correct, or a reward that --method_file registers."""
    shuffle_rewards: bool = False
    """A control: permute the rewards within each group."""

    def __post_init__(self) -> None:
        max_scale = {"dropout": 0.99, "text": 0}.get(self.exploration, 100)
        require_in_range("exploration_scale", self.exploration_scale, 0, max_scale)


def restore_policy(source: SourceRun) -> tuple[Layout, Thinker]:
    """Returns the evaluation layout and the thinker of the run that `source` describes."""
    max_step_count = Proofs(source.longest_proof, source.longest_reasoning)
    method = find_method(source.settings.method)
    stage = method.build_stages(source.settings, max_step_count)[source.stage]
    layout = stage.layout(stage.level, source.longest_proof)
    if layout.generates_prefix(source.longest_proof):
        raise CoconutError("The run in --init_from generates steps before it thinks. Finish it.")
    return layout, stage.thinker


def _generates_steps(source: SourceRun) -> bool:
    return restore_policy(source)[0].dropped < source.longest_proof


def choose_defaults(source: SourceRun, preset: str) -> dict[str, Any]:
    """Returns the defaults for settings and options that depend on the policy."""
    thinker, defaults = restore_policy(source)[1], dict[str, Any]()
    if _generates_steps(source):
        defaults["max_new_tokens"] = source.longest_reasoning + PAPER_RECIPE["max_new_tokens"]
    if thinker.is_stochastic:
        defaults["exploration"] = "text"
    if isinstance(thinker, DensityThinker):
        defaults |= DENSITY_RECIPE | (DENSITY_PAPER_RECIPE if preset == "paper" else {})
    return defaults


@register(
    "grpo",
    options=Options,
    list_used_settings=lambda settings: (),
    recipes={"paper": PAPER_RECIPE, "tiny": SCRATCH_RECIPE, "small": SCRATCH_RECIPE},
    choose_source_defaults=choose_defaults,
    function_options=(REWARDS, ADVANTAGES, OBJECTIVES),
)
def build_stages(settings: Settings, max_step_count: Proofs, options: Options) -> list[Stage]:
    """Returns one stage, with the layout that the policy was evaluated with."""
    if settings.source_run is None:
        raise CoconutError(
            "grpo continues a trained model: use train, with --init_from or --model."
        )
    policy_layout, policy = restore_policy(settings.source_run)
    has_deterministic_thoughts = policy_layout.thoughts and not isinstance(policy, DensityThinker)
    if options.exploration == "noise" and not has_deterministic_thoughts:
        raise CoconutError("--exploration=noise needs a policy with deterministic thoughts.")
    default_scales = PRETRAINED_SCALES if settings.model else SCRATCH_SCALES
    scale = options.exploration_scale
    thinker = ExploringThinker(
        inner=policy,
        exploration=options.exploration,
        scale=default_scales[options.exploration] if scale is None else scale,
        trains_only_values=options.trained_weights == "values" and not settings.lora_rank,
        has_reference=options.kl_weight > 0,
    )
    drops_all_steps = not _generates_steps(settings.source_run)

    def create_layout(level: int, steps: int) -> Layout:
        dropped = steps if drops_all_steps else min(policy_layout.dropped, steps)
        return dataclasses.replace(policy_layout.without_views(), dropped=dropped)

    return [Stage(create_layout, thinker, update=PolicyUpdate(options))]
