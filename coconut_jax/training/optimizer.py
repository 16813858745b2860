"""Optimizers with a learning rate of 1, and the schedule that scales their updates."""

import functools
import math

import jax
import optax

from coconut_jax.methods.settings import Settings
from coconut_jax.model.transformer import Params
from coconut_jax.training.muon import create_muon


def make_optimizer(settings: Settings, dtype: str = "float32") -> optax.GradientTransformation:
    """Returns the optimizer, with its matmuls in `dtype`, and without the learning rate.

    The train step applies that, so resetting the optimizer's state does not restart the schedule.
    """
    return _create_optimizer(
        settings.optimizer,
        settings.weight_decay,
        settings.clip_norm,
        settings.adamw_rate_ratio,
        dtype,
    )


@functools.cache  # Runs with equal arguments share one object, and so their compiled steps.
def _create_optimizer(
    name: str, weight_decay: float, clip_norm: float | None, adamw_rate_ratio: float, dtype: str
) -> optax.GradientTransformation:
    if name == "adamw":
        optimizer = optax.adamw(1.0, weight_decay=weight_decay)
    else:
        parts = {
            "matrices": create_muon(weight_decay, dtype),
            "rest": optax.adamw(adamw_rate_ratio, b2=0.99, weight_decay=weight_decay),
        }
        optimizer = optax.partition(parts, _label_params)
    if clip_norm is None:
        return optimizer
    return optax.chain(optax.clip_by_global_norm(clip_norm), optimizer)


def _label_params(params: Params) -> Params:
    return jax.tree.map_with_path(
        lambda path, _: "matrices" if path[-1].key == "kernel" else "rest", params
    )


def compute_learning_rate(
    settings: Settings,
    update_count: int,
    stage_update_count: int,
    total_updates: int,
    final_updates: range | None = None,
) -> float:
    """Returns the learning rate of the next update.

    Args:
        settings: The peak rate, the warm-up and the cooldown.
        update_count: The number of updates so far.
        stage_update_count: The number of those in the current stage.
        total_updates: The number of updates in the whole schedule.
        final_updates: If the run ends early, its last updates, in which the rate decays to 0.
    """
    warmup_factor = (stage_update_count + 1) / max(
        settings.warmup, settings.warmup_share * total_updates, 1
    )
    decay_factor = (total_updates - update_count) / max(settings.cooldown * total_updates, 1)
    if final_updates:
        decay_factor = min(decay_factor, (final_updates.stop - update_count) / len(final_updates))
    if settings.cosine and decay_factor < 1:
        decay_factor = (1 - math.cos(math.pi * decay_factor)) / 2
    return settings.learning_rate * min(warmup_factor, 1) * min(decay_factor, 1)
