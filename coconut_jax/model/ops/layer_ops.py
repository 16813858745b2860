"""`dot` and `attend`, through which a layer does all of its matmuls, and `create_window`.

Every optimization that depends on the device or on the pass is behind these methods: packed
tokens, the CPU's matmul forms, fused attention, sharding and saved activations.
"""

import dataclasses
import math

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from coconut_jax.model.attention import Heads, KeyValue, PastKeyValues, Positions, attend
from coconut_jax.model.convolution import gather_history
from coconut_jax.model.dropout import Dropout
from coconut_jax.model.interventions import Intervention, Site
from coconut_jax.model.ops import cpu_matmul
from coconut_jax.model.ops.branch_attention import attend_in_branches
from coconut_jax.model.ops.kernels import CausalKernel, MaskedKernel
from coconut_jax.model.ops.matmul import einsum, get_precision
from coconut_jax.model.ops.packing import Packing
from coconut_jax.model.ops.saved_activations import ActivationRecorder
from coconut_jax.runtime.sharding import constrain, gather_weight, get_weight_axes

# A group of tokens is a row of the batch or, with packing, the non-padding tokens of one shard.
TokenFeatures = Float[Array, "group token feature"]
TokenHeads = Float[Array, "group token head head_size"]

QUERY_BLOCK_COUNT, MIN_QUERY_BLOCK_SIZE = 3, 128


@dataclasses.dataclass(frozen=True)
class Backend:
    """The implementations that suit a device. `model/factory.py` chooses them.

    Attributes:
        fused_attention: The kernel for a pass that has no past, or None for plain attention.
        masked_attention: The kernel for branches, or None for plain attention.
        is_branched: Whether the model is called under a `jax.vmap` over `BRANCH_AXIS`.
        uses_cpu_matmuls: Whether matmuls take the forms of `cpu_matmul.py`.
        has_transposed_weights: Whether matrices are stored as (output, input), which makes
            decoding on a CPU faster.
        unrolls_layers: Whether even a deep model is unrolled, and not scanned.
    """

    fused_attention: CausalKernel | None = None
    masked_attention: MaskedKernel | None = None
    is_branched: bool = False
    uses_cpu_matmuls: bool = False
    has_transposed_weights: bool = False
    unrolls_layers: bool = False

    def compute_logits(
        self, hidden: Float[Array, "... width"], table: Float[Array, "vocabulary width"]
    ) -> Float[Array, "... vocabulary"]:
        max_row_count = cpu_matmul.MAX_TRAINING_ROWS
        if self.has_transposed_weights:
            max_row_count = cpu_matmul.MAX_DECODING_ROWS
        if not self.uses_cpu_matmuls or math.prod(hidden.shape[:-1]) > max_row_count:
            return einsum("...d,vd->...v", hidden, table)
        logits = cpu_matmul.multiply_transposed(hidden.reshape(-1, hidden.shape[-1]), table)
        return logits.reshape(*hidden.shape[:-1], len(table))


class LayerOps(flax.struct.PyTreeNode):
    """The operations of one layer application.

    Attributes:
        dtype: The precision of matmuls.
        width: The model's hidden size.
        positions: The positions of the tokens, in padded rows.
        packing: How the tokens were packed, or None if they are in padded rows.
        past: This layer's cached keys and values.
        recorder: Receives each matmul result, and may replace it.
    """

    backend: Backend = flax.struct.field(pytree_node=False)
    dtype: str = flax.struct.field(pytree_node=False)
    width: int = flax.struct.field(pytree_node=False)
    positions: Positions
    packing: Packing | None
    past: PastKeyValues
    recorder: ActivationRecorder | None
    intervention: Intervention | None = None

    def intervene(self, site: Site, depth: Array | int, x: Array) -> Array:
        """Returns the activation `x`, after any intervention at `site` and `depth`."""
        if not self.intervention:
            return x
        return self.pack(self.intervention.apply(site, depth, self.positions, self.unpack(x)))

    def dot(
        self,
        x: TokenFeatures,
        kernel: Float[Array, "input output"],
        bias: Float[Array, " output"] | None,
        name: str,
    ) -> TokenFeatures:
        """Returns `x @ kernel + bias` in `dtype`. The layer's `name` decides its sharding."""
        rows = x.reshape(-1, x.shape[-1]).astype(self.dtype)
        y = self._multiply(rows, kernel.astype(self.dtype), name)
        y = y if bias is None else y + bias.astype(self.dtype)
        y = self._save_activation(y.reshape(*x.shape[:-1], -1))
        has_sharded_output = get_weight_axes(name, "kernel")[1] == "inner"
        return constrain(y, "batch", None, "inner" if has_sharded_output else None)

    def attend(
        self, query: TokenHeads, key: TokenHeads, value: TokenHeads, dropout: Dropout | None
    ) -> tuple[TokenFeatures, KeyValue]:
        """Returns causal attention with its heads concatenated, and the new cache entries."""
        query, key, value = map(self._unpack_heads, (query, key, value))
        current, backend = KeyValue(key, value), self.backend
        is_allowed = (
            self.intervention.is_allowed
            if self.intervention and self.intervention.blocked
            else None
        )
        if backend.is_branched and backend.masked_attention:
            output = attend_in_branches(
                backend.masked_attention, query, current, self.positions, self.past
            )
        elif self.past or self.recorder or is_allowed:
            output = attend(
                query,
                current,
                self.positions,
                self.past,
                dropout,
                self._save_activation,
                is_allowed,
            )
        elif backend.fused_attention:
            lengths = jnp.full(len(query), query.shape[2])
            if self.packing:
                lengths = (self.packing.unpacked_indices >= 0).sum(1)
            output = backend.fused_attention(query, key, value, lengths)
        else:
            output = _attend_in_blocks(query, current, self.positions, dropout)
        output = constrain(output, "batch", "inner").swapaxes(1, 2)
        output = self.pack(output)
        return output.reshape(*output.shape[:2], -1), current

    def create_window(self, x: TokenFeatures, size: int) -> tuple[list[TokenFeatures], Array]:
        """Returns `x` delayed by 0 to `size` - 1 positions, and `x` as an entry of the cache."""
        rows = self.unpack(x)
        pack, length = self.pack, rows.shape[1]
        if self.past:
            history = gather_history(self.past, self.positions[:, :1] + jnp.arange(1 - size, 0))
            extended = jnp.concatenate([history, rows], axis=1)
            delayed = [pack(extended[:, size - 1 - lag :][:, :length]) for lag in range(1, size)]
        else:  # Packed rows are contiguous, so a shift needs only a mask at each row's start.
            offsets = pack(jnp.broadcast_to(jnp.arange(length), self.positions.shape))[..., None]
            shifted = (jnp.pad(x, ((0, 0), (lag, 0), (0, 0)))[:, :-lag] for lag in range(1, size))
            delayed = [jnp.where(offsets >= lag, y, 0) for lag, y in enumerate(shifted, 1)]
        return [x, *delayed], rows[:, None]

    def broadcast_rows(self, x: Float[Array, "batch feature"]) -> TokenFeatures:
        """Returns, for each token, the entry of `x` that belongs to its row."""
        return self.pack(jnp.broadcast_to(x[:, None], (*self.positions.shape, x.shape[-1])))

    def pack(self, rows: Array) -> Array:
        return self.packing.pack(rows) if self.packing else rows

    def unpack(self, tokens: Array) -> Array:
        return self.packing.unpack(tokens) if self.packing else tokens

    def _multiply(self, rows: Array, kernel: Array, name: str) -> Array:
        backend, is_wide = self.backend, self.width >= cpu_matmul.MIN_WIDTH
        if backend.uses_cpu_matmuls and self.packing:
            skips_padding = (
                is_wide
                and min(kernel.shape) >= cpu_matmul.MIN_SKIPPING_SIZE
                and len(self.positions) <= cpu_matmul.MAX_SKIPPING_BATCH_SIZE
            )
            token_count = (self.packing.packed_indices >= 0).sum() if skips_padding else None
            return cpu_matmul.multiply_many_rows(rows, kernel, token_count)
        if backend.has_transposed_weights and len(rows) <= cpu_matmul.MAX_DECODING_ROWS:
            return cpu_matmul.multiply_transposed(rows, kernel.T)
        if backend.uses_cpu_matmuls and is_wide and len(rows) <= cpu_matmul.MAX_TRAINING_ROWS:
            return cpu_matmul.multiply_few_rows(rows, kernel)
        if backend.uses_cpu_matmuls and not is_wide and len(rows) > cpu_matmul.MAX_DECODING_ROWS:
            return cpu_matmul.multiply_many_rows(rows, kernel, None)
        kernel = gather_weight(kernel, name, "kernel")
        return jax.lax.dot(rows, kernel, precision=get_precision(self.dtype))

    def _unpack_heads(self, x: TokenHeads) -> Heads:
        x = self.unpack(constrain(x, "batch", None, "inner"))
        return constrain(x.swapaxes(1, 2), "batch", "inner")

    def _save_activation(self, result: Array) -> Array:
        return self.recorder(result) if self.recorder else result


def _attend_in_blocks(
    query: Heads, current: KeyValue, positions: Positions, dropout: Dropout | None
) -> Heads:
    """Computes `attend` without a past. Each block of queries skips the keys that follow it."""
    length = query.shape[2]
    block_size = max(MIN_QUERY_BLOCK_SIZE, math.ceil(length / QUERY_BLOCK_COUNT))
    outputs = []
    for start in range(0, length, block_size):
        queries, keys = slice(start, start + block_size), slice(start + block_size)
        visible = KeyValue(current.key[:, :, keys], current.value[:, :, keys])
        block_dropout = dropout and dropout.slice_mask(queries, keys)
        outputs.append(attend(query[:, :, queries], visible, positions[:, keys], (), block_dropout))
    return jnp.concatenate(outputs, axis=2)
