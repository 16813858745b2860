"""The loss of one update and its gradient, accumulated over micro-batches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, UInt32

from coconut_jax.model.dropout import fold_in_optional
from coconut_jax.model.loops import draw_loop_count, set_loop_count
from coconut_jax.model.lora import merge_params
from coconut_jax.model.transformer import Params, Transformer
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.thinking.thinker import (
    COCONUT,
    Lesson,
    Metric,
    Term,
    Thinker,
    Totals,
    select_trained_params,
)
from coconut_jax.tokens.batching import Batch

Scalar = Float[Array, ""]
Scalars = dict[str, Scalar]
Seed = UInt32[Array, ""] | None  # None turns dropout off.

# The other keys in the lines of metrics.jsonl, which a `Metric` cannot have as its name.
RESERVED_NAMES = ("step", "stage", "loss", "grad_norm", "learning_rate")
RESERVED_PREFIXES = ("loss_", "validation_")


class LossOutput(NamedTuple):
    """The result for one micro-batch. Terms and metrics are summed, and `outputs` are stacked."""

    terms: dict[str, Term]
    metrics: Scalars
    outputs: Any = None


class Gradient(NamedTuple):
    loss: Scalar  # The weighted sum of the terms.
    terms: Scalars  # Without their weights.
    grads: Params  # With respect to the parameters that the thinker trains.
    metrics: Scalars
    outputs: Any  # Their leading axis is the micro-batch.


def compute_loss_and_grad(
    model: Transformer,
    params: Params,
    batches: Batch,
    seed: Seed = None,
    thinker: Thinker = COCONUT,
    step: int | Int[Array, ""] = 1,
) -> Gradient:
    """Returns the loss and gradient of update `step`, summed over the micro-batches.

    The leading axis of `batches` is the micro-batch.
    """
    totals, architecture = Totals.from_batches(batches), model.architecture
    loop_count = None
    if seed is not None and 0 < architecture.min_loops < architecture.loops:
        loop_count = draw_loop_count(architecture, seed)

    def compute_loss(params: Params, batch: Batch) -> LossOutput:
        seeds = fold_in_optional(seed, batch.row_index)
        params = params if loop_count is None else set_loop_count(params, loop_count)
        lesson = Lesson(thinker, model, params, batch, seeds, totals, step)
        terms, metrics = _split_loss_output(thinker.loss(lesson))
        return LossOutput(terms, metrics)

    gradient = accumulate_gradient(compute_loss, model, thinker, params, batches)
    if loop_count is None:
        return gradient
    return gradient._replace(metrics=gradient.metrics | {"loop_count": loop_count})


def accumulate_gradient[B](
    compute_loss: Callable[[Params, B], LossOutput],
    model: Transformer,
    thinker: Thinker,
    params: Params,
    batches: B,
) -> Gradient:
    """Sums the gradient of `compute_loss` over the leading axis of the arrays in `batches`."""
    trained_params = select_trained_params(thinker, model.architecture, params)

    def sum_terms(trained: Params, batch: B) -> tuple[Scalar, tuple]:
        terms, metrics, outputs = compute_loss(merge_params(params, trained), batch)
        loss = jnp.stack([term.weight * term.value for term in terms.values()]).sum()
        return loss, ({name: term.value for name, term in terms.items()}, metrics, outputs)

    @jax.jit  # So that it is traced once.
    def compute_micro_batch(batch: B) -> Gradient:
        compute = jax.value_and_grad(sum_terms, has_aux=True)
        (loss, (terms, metrics, outputs)), grads = compute(trained_params, batch)
        return Gradient(loss, terms, grads, metrics, outputs)

    def accumulate_micro_batch(total: Gradient, batch: B) -> tuple[Gradient, Any]:
        gradient = compute_micro_batch(batch)
        return optax.tree.add(total, gradient._replace(outputs=None)), gradient.outputs

    first_batch = jax.tree.map(lambda x: x[0], batches)
    if len(jax.tree.leaves(batches)[0]) == 1:  # This avoids a second copy of the gradient.
        gradient = compute_micro_batch(first_batch)
        return gradient._replace(outputs=jax.tree.map(lambda x: x[None], gradient.outputs))
    shapes = jax.eval_shape(compute_micro_batch, first_batch)._replace(outputs=None)
    total, outputs = jax.lax.scan(accumulate_micro_batch, optax.tree.zeros_like(shapes), batches)
    return total._replace(outputs=outputs)


def _split_loss_output(output: Any) -> tuple[dict[str, Term], Scalars]:
    """Validates a loss function's result, and returns its terms and metrics."""
    entries = dict(output) if isinstance(output, dict) else {}
    terms = {name: entry for name, entry in entries.items() if isinstance(entry, Term)}
    metrics = {name: entry for name, entry in entries.items() if isinstance(entry, Metric)}
    if not terms or len(terms) + len(metrics) < len(entries):
        raise CoconutError(
            f"A loss should return a dictionary of Terms, and any Metrics, not {output!r:.60}."
        )
    for name, entry in entries.items():
        if jnp.shape(entry.value):
            raise CoconutError(
                f"The loss's {name!r} should be a scalar. Its shape is {jnp.shape(entry.value)}."
            )
        if name in metrics and (name in RESERVED_NAMES or name.startswith(RESERVED_PREFIXES)):
            raise CoconutError(f"metrics.jsonl already uses the name {name!r}. Rename the Metric.")
    values = {name: jnp.asarray(metric.value, jnp.float32) for name, metric in metrics.items()}
    return terms, values
