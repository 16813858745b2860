"""Shards parameters, batches and activations over the mesh, according to `RULES`."""

import math
from typing import Any

import jax
import numpy as np

AXES = ("data", "fsdp", "tensor")

# Maps each logical axis of an array to the mesh axes that it is sharded over.
RULES: dict[str, tuple[str, ...]] = {
    "batch": ("data", "fsdp"),
    "width": ("fsdp",),  # The model width of a stored weight. It is gathered just before use.
    "inner": ("tensor",),  # Attention heads, and the MLP's features.
    "vocabulary": ("tensor",),
}
# The modules that end a sublayer, by projecting from the "inner" axis back to the model width.
OUTPUT_PROJECTIONS = ("c_proj", "o_proj", "down_proj")

LogicalAxes = tuple[str | None, ...]
BATCH, MICRO_BATCHES = jax.P(RULES["batch"]), jax.P(None, RULES["batch"])
REPLICATED = jax.P()


def create_mesh(devices: np.ndarray) -> jax.sharding.Mesh:
    """Returns a mesh over `devices`, an array with one dimension for each of `AXES`."""
    return jax.sharding.Mesh(devices, AXES, axis_types=(jax.sharding.AxisType.Auto,) * len(AXES))


def get_weight_axes(module: str, name: str) -> LogicalAxes:
    """Returns the logical axes of the parameter `name` in the module named `module`."""
    if name == "embedding":
        return "vocabulary", "width"
    if name == "kernel":
        return ("inner", "width") if module.endswith(OUTPUT_PROJECTIONS) else ("width", "inner")
    return ("width",)


def count_shards(axis: str) -> int:
    """Returns the number of shards of the logical axis `axis` on the current mesh."""
    return math.prod(jax.sharding.get_abstract_mesh().shape.get(name, 1) for name in RULES[axis])


def make_spec(shape: tuple[int, ...], axes: LogicalAxes) -> jax.P:
    """Returns the partition spec for an array with `shape` and the logical axes `axes`.

    An axis whose size is not divisible by its shard count, such as 9 heads by 2, is replicated.
    """
    pairs = zip(shape, axes, strict=False)
    return jax.P(
        *(RULES[axis] if axis and size % count_shards(axis) == 0 else None for size, axis in pairs)
    )


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Applies a sharding constraint to `x`, whose leading dimensions have the logical `axes`."""
    if jax.sharding.get_abstract_mesh().size <= 1:
        return x
    return jax.lax.with_sharding_constraint(x, make_spec(x.shape, axes))


def gather_weight(weight: jax.Array, module: str, name: str) -> jax.Array:
    """Returns `weight`, the parameter `name` of `module`, all-gathered over the `fsdp` axis.

    Without this constraint, the compiler might gather the batch instead.
    """
    return constrain(
        weight, *(None if axis == "width" else axis for axis in get_weight_axes(module, name))
    )


def make_specs(tree: Any) -> Any:
    """Returns a partition spec for each leaf of `tree`, chosen by the leaf's path.

    `tree` holds parameters, or optimizer state, whose paths end in the parameters' names.
    """

    def make_leaf_spec(path: tuple[Any, ...], x: Any) -> jax.P:
        keys = [getattr(part, "key", "") for part in path]
        name = keys[-1] if keys else ""
        module = keys[-2] if len(keys) > 1 else ""
        return make_spec(x.shape, get_weight_axes(module, name))

    return jax.tree.map_with_path(make_leaf_spec, tree)


def make_shardings(tree: Any) -> Any:
    """Returns `make_specs(tree)` as shardings on the current mesh."""
    return jax.tree.map(
        lambda spec: jax.NamedSharding(jax.sharding.get_mesh(), spec), make_specs(tree)
    )


def count_bytes_per_device(tree: Any) -> int:
    """Returns the bytes of `tree` on one device. It needs only shapes and an abstract mesh."""
    mesh = jax.sharding.get_abstract_mesh()

    def count_leaf_bytes(x: Any, spec: jax.P) -> int:
        return math.prod(jax.NamedSharding(mesh, spec).shard_shape(x.shape)) * x.dtype.itemsize

    return sum(jax.tree.leaves(jax.tree.map(count_leaf_bytes, tree, make_specs(tree))))


def shard_params(params: Any) -> Any:
    """Returns `params` sharded over the current mesh. Lazy tensors are read shard by shard."""

    def shard_leaf(x: Any, sharding: jax.NamedSharding) -> jax.Array:
        if isinstance(x, jax.Array):
            return jax.device_put(x, sharding)
        return jax.make_array_from_callback(x.shape, sharding, lambda index: np.asarray(x[index]))

    return jax.tree.map(shard_leaf, params, make_shardings(params))


def list_local_shards() -> list[int]:
    """Returns the indices of the batch shards that are on this host's devices."""
    sharding = jax.NamedSharding(jax.sharding.get_mesh(), BATCH)
    shard_indices = sharding.addressable_devices_indices_map((count_shards("batch"),)).values()
    return sorted({index[0].start or 0 for index in shard_indices if index})


def make_global_batch(local_batch: Any, spec: jax.P) -> Any:
    """Assembles global arrays with the partition `spec` from each host's `local_batch`.

    `local_batch` holds only the shards in `list_local_shards()`. The last axis that `spec` names is
    the batch axis.
    """
    sharding, axis = jax.NamedSharding(jax.sharding.get_mesh(), spec), len(spec) - 1
    local_count, global_count = len(list_local_shards()), count_shards("batch")

    def make_global_array(x: np.ndarray) -> jax.Array:
        shape = (*x.shape[:axis], x.shape[axis] // local_count * global_count, *x.shape[axis + 1 :])
        return jax.make_array_from_process_local_data(sharding, x, shape)

    return jax.tree.map(make_global_array, local_batch) if sharding.mesh.size > 1 else local_batch
