"""Saves a layer's matmul results, so that a later pass over the same input can reuse them.

`thinking/gradient.py` needs this. Results are matched by the order of their calls, so a layer may
use one weight any number of times.
"""

import collections
import itertools
import math

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from coconut_jax.runtime import sharding


class ActivationRecorder(flax.struct.PyTreeNode):
    """Is called with each matmul result of one layer application.

    Attributes:
        saved: The results of an earlier pass. They replace the new ones, whose matmuls XLA then
            removes. The gradient of a saved result is the cotangent that reaches it.
        propagates_gradient: Whether that cotangent also flows into the replaced matmul's inputs.
        recorded: The results of this pass, before any replacement.
    """

    saved: list[Array] | None = None
    propagates_gradient: bool = flax.struct.field(pytree_node=False, default=True)
    recorded: list[Array] = flax.struct.field(default_factory=list)

    def __call__(self, result: Array) -> Array:
        self.recorded.append(result)
        if self.saved is None:
            return result
        saved = self.saved[len(self.recorded) - 1]
        return _substitute_value(result, saved) if self.propagates_gradient else saved

    def restart(self, saved: "SavedActivations | None") -> "ActivationRecorder":
        """Returns a recorder for another layer application, which reuses any `saved` results."""
        return ActivationRecorder(saved.split() if saved else None, self.propagates_gradient)


class SavedActivations(flax.struct.PyTreeNode):
    """A layer's results, concatenated into few arrays, since a scan stores each by its own kernel.

    Attributes:
        arrays: The concatenated results.
        layout: For each of `arrays`, the call index and the shape of each result in it.
    """

    arrays: list[Float[Array, "batch feature"]]
    layout: tuple[tuple[tuple[int, tuple[int, ...]], ...], ...] = flax.struct.field(
        pytree_node=False
    )

    @classmethod
    def concatenate(cls, results: list[Array]) -> "SavedActivations":
        """Groups `results` by dtype. Under tensor parallelism, their shardings keep them apart."""
        groups: dict[object, list[int]] = collections.defaultdict(list)
        for index, result in enumerate(results):
            groups[index if sharding.count_shards("inner") > 1 else result.dtype].append(index)
        arrays = [
            jnp.hstack([results[i].reshape(len(results[i]), -1) for i in indices])
            for indices in groups.values()
        ]
        layout = (tuple((i, results[i].shape) for i in indices) for indices in groups.values())
        return cls(arrays, tuple(layout))

    def split(self) -> list[Array]:
        """Returns the results that `concatenate` was given."""
        results = {}
        for array, entries in zip(self.arrays, self.layout, strict=True):
            ends = list(itertools.accumulate(math.prod(shape[1:]) for _, shape in entries))
            for (index, shape), part in zip(entries, jnp.split(array, ends[:-1], 1), strict=True):
                results[index] = part.reshape(shape)
        return [results[index] for index in range(len(results))]

    def get_attention_scores(self) -> Float[Array, "batch head query key"]:
        """Returns the masked and scaled scores, which are a layer's first result with four axes."""
        return next(result for result in self.split() if result.ndim == 4)


@jax.custom_jvp
def _substitute_value(result: Array, saved: Array) -> Array:
    """Returns `saved`, and passes the cotangent to both arguments."""
    return saved


_substitute_value.defjvp(lambda values, tangents: (values[1], tangents[0] + tangents[1]))
