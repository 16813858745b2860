"""All stages in one pass: a short text branches off the rollout after each stage's thoughts.

The stages of Coconut's curriculum share their question and their first thoughts. So one prefill and
one rollout serve them all. A branch attends to the question, its stage's thoughts and itself.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from coconut_jax.model.ops.branch_attention import BRANCH_AXIS
from coconut_jax.model.transformer import Transformer
from coconut_jax.thinking.context import ExampleSeeds
from coconut_jax.thinking.rollout import Rollout, read_text
from coconut_jax.tokens.batching import Batch
from coconut_jax.tokens.layout import BRANCH_SUFFIX_VIEW, BRANCH_TARGET_VIEW, BRANCH_THOUGHTS_VIEW

BRANCH_METRIC = "stage_{}_loss"  # The name of a branch's mean cross-entropy in metrics.jsonl.


class BranchOutput(NamedTuple):
    """The targets of all branches, and the hidden states that predict them."""

    hidden: Float[Array, "batch branch target width"]
    targets: Int[Array, "batch branch target"]
    is_target: Bool[Array, "batch branch target"]
    capacity: int  # An upper bound on the number of targets in one shard.


def list_branch_views(batch: Batch) -> list[str]:
    """Returns the name of each branch's target view. A batch without branches has none."""
    branch_count = batch.view(BRANCH_THOUGHTS_VIEW).tokens.shape[1]
    return [BRANCH_TARGET_VIEW.format(index) for index in range(branch_count)]


def run_branches(
    model: Transformer, rollout: Rollout, batch: Batch, seeds: ExampleSeeds = None
) -> BranchOutput:
    """Runs the backbone on every branch of `batch`, in one forward pass."""
    views = [batch.view(name) for name in list_branch_views(batch)]
    length = max(view.tokens.shape[1] for view in views)
    padded = [jnp.pad(view.tokens, ((0, 0), (0, length - view.tokens.shape[1]))) for view in views]
    targets, suffix = jnp.stack(padded, axis=1), batch.view(BRANCH_SUFFIX_VIEW).tokens
    unbound, variables = model.unbind()
    backend = dataclasses.replace(model.backend, is_branched=True)
    model = unbound.clone(backend=backend).bind(variables)

    def run_branch(
        thought_count: Int[Array, " batch"], target: Int[Array, "batch target"]
    ) -> Array:
        thought_mask = jnp.arange(rollout.thinks.shape[1]) < thought_count[:, None]
        text = jnp.concatenate([suffix, target[:, :-1]], axis=1)
        hidden, _ = read_text(model, rollout._replace(thinks=thought_mask), text, seeds)
        return hidden[:, suffix.shape[1] :]

    thought_counts = batch.view(BRANCH_THOUGHTS_VIEW).tokens
    hidden = jax.vmap(run_branch, 1, 1, axis_name=BRANCH_AXIS)(thought_counts, targets)
    is_target = jnp.arange(length) < jnp.stack([view.length for view in views], axis=1)[..., None]
    capacity = sum(view.packed_indices.shape[1] for view in views)
    return BranchOutput(hidden, targets, is_target, capacity)
