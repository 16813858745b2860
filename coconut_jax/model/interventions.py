"""Changes activations and attention inside the model. A model without them traces none of this."""

import dataclasses
from collections.abc import Callable
from typing import Literal, NamedTuple, get_args

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

Site = Literal["residual", "heads", "mlp"]
Segment = Literal["question", "thoughts", "text"]
SITES, SEGMENTS = get_args(Site), get_args(Segment)

INTERVENTION = "backbone_intervention"  # An optional entry of a backbone's parameters.


@dataclasses.dataclass(frozen=True, eq=False)
class Hook:
    """Replaces an activation by a function of it, at every position of one segment.

    Attributes:
        site: "residual" is the layer's input, "heads" is the attention's result before its output
            projection, and "mlp" is the MLP's output.
        layer: The layer's index from 0, as in `trace_activations`. It keeps growing across loops.
        segment: "question", which ends with <bot>, "thoughts", or "text", which starts with <eot>.
        function: A JAX function of one position's activation. That has the shape (width,), or
            (head, head_size) at "heads".

    Example:
        hook = coconut_jax.Hook("heads", 1, "thoughts", lambda x: x.at[0].set(0))
        replies = model.ask(questions, hooks=[hook])
    """

    site: Site
    layer: int
    segment: Segment
    function: Callable[[Array], Array]


class ResidualPatch(NamedTuple):
    """Replaces the input of one layer at one position of each row, without a new compilation."""

    layers: Int[Array, " batch"]  # -1 changes nothing.
    positions: Int[Array, " batch"]
    vectors: Float[Array, "batch width"]


class Intervention(flax.struct.PyTreeNode):
    """All changes to one batch.

    Attributes:
        blocked: Pairs of the queries' segment and the keys'. A position always attends to itself.
        starts: The positions at which each row's thoughts and its text start.
    """

    hooks: tuple[Hook, ...] = flax.struct.field(pytree_node=False, default=())
    blocked: tuple[tuple[Segment, Segment], ...] = flax.struct.field(pytree_node=False, default=())
    patch: ResidualPatch | None = None
    starts: Int[Array, "batch 2"] | None = None

    def is_in_segment(self, positions: Int[Array, "batch length"], segment: Segment) -> Array:
        assert self.starts is not None
        return (positions[..., None] >= self.starts[:, None]).sum(-1) == SEGMENTS.index(segment)

    def is_allowed(
        self, queries: Int[Array, "batch query"], keys: Int[Array, "batch key"]
    ) -> Bool[Array, "batch 1 query key"]:
        """Returns whether each position of `queries` may attend to each position of `keys`."""
        is_blocked = [
            self.is_in_segment(queries, source)[..., None]
            & self.is_in_segment(keys, target)[:, None]
            for source, target in self.blocked
        ]
        return ((queries[..., None] == keys[:, None]) | ~jnp.stack(is_blocked).any(0))[:, None]

    def apply(
        self,
        site: Site,
        depth: Int[Array, ""] | int,
        positions: Int[Array, "batch length"],
        x: Float[Array, "batch length ..."],
    ) -> Float[Array, "batch length ..."]:
        """Returns the activation `x` after the patch and the hooks of `site` and `depth`."""
        if self.patch and site == "residual":
            layers, patched_positions, vectors = (array[:, None] for array in self.patch)
            is_patched = (layers == depth) & (positions == patched_positions)
            x = jnp.where(is_patched[..., None], vectors, x)
        for hook in self.hooks:
            if hook.site == site:
                mask = (depth == hook.layer) & self.is_in_segment(positions, hook.segment)
                changed = jax.vmap(jax.vmap(hook.function))(x).astype(x.dtype)
                x = jnp.where(jnp.expand_dims(mask, range(2, x.ndim)), changed, x)
        return x
