"""Attention of several texts that continue the same caches, in one call of a fused kernel.

The texts are the instances of a `jax.vmap` over `BRANCH_AXIS`. Mapping the kernel itself would copy
the caches for each of them, and plain attention would write all their scores to memory.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from coconut_jax.model.attention import Heads, KeyValue, PastKeyValues, Positions
from coconut_jax.model.ops.kernels import MaskedKernel

BRANCH_AXIS = "branch"


def attend_in_branches(
    kernel: MaskedKernel, query: Heads, current: KeyValue, positions: Positions, past: PastKeyValues
) -> Heads:
    """Computes `attend` without dropout. Only the positions of `past` may differ by branch."""
    (batch_size, length), branch_count = positions.shape, jax.lax.axis_size(BRANCH_AXIS)

    def join_branches(x: Array) -> Array:
        return jax.lax.all_gather(x, BRANCH_AXIS, axis=2, tiled=True)

    own_mask = np.kron(np.eye(branch_count, dtype=bool), np.tri(length, dtype=bool))
    masks = [jnp.broadcast_to(own_mask, (batch_size, 1, *own_mask.shape))]
    keys, values = [join_branches(current.key)], [join_branches(current.value)]
    # The question comes last, so that the kernel can skip its padding.
    for key_value, key_positions in reversed(past):
        masks.append(join_branches(key_positions[:, None, None] < positions[:, None, :, None]))
        keys.append(key_value.key)
        values.append(key_value.value)
    key, value = jnp.concatenate(keys, 2), jnp.concatenate(values, 2)
    output = kernel(join_branches(query), key, value, jnp.concatenate(masks, 3))
    by_branch = output.reshape(*query.shape[:2], branch_count, *query.shape[2:])
    is_own = jnp.arange(branch_count) == jax.lax.axis_index(BRANCH_AXIS)
    # Indexing would have a scatter as its gradient.
    return jnp.where(is_own[:, None, None], by_branch, 0).sum(2, dtype=output.dtype)
