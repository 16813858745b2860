"""Fused attention kernels. None applies attention dropout.

A kernel's output and gradients are undefined at padding, which `Packing` discards.
"""

import functools
import importlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from coconut_jax.model.attention import Heads
from coconut_jax.runtime import jax_internals, sharding

Lengths = Int[Array, " batch"]  # The number of tokens in each row. Padding follows them.
Mask = Bool[Array, "batch 1 query key"]
CausalKernel = Callable[[Heads, Heads, Heads, Lengths], Heads]
MaskedKernel = Callable[[Heads, Heads, Heads, Mask], Heads]

CUDNN_LENGTH_MULTIPLE = 8
TPU_BLOCK_SIZES = (512, 384, 256, 128)  # In positions. Each is a multiple of the last.


def attend_with_cudnn(query: Heads, key: Heads, value: Heads, lengths: Lengths) -> Heads:
    """Computes causal attention with cuDNN, which skips each row's padding."""

    def attend(query: Heads, key: Heads, value: Heads, lengths: Lengths) -> Heads:
        return _call_cudnn("PADDING_CAUSAL", query, key, value, lengths, lengths)

    return _attend_per_shard(attend, query, key, value, lengths, multiple=CUDNN_LENGTH_MULTIPLE)


def attend_masked_with_cudnn(query: Heads, key: Heads, value: Heads, mask: Mask) -> Heads:
    """Computes attention under `mask`. cuDNN skips the keys after a row's last unmasked one."""
    query_count, key_count = mask.shape[2:]

    def attend(query: Heads, key: Heads, value: Heads, mask: Mask) -> Heads:
        key_lengths = (mask.any((1, 2)) * jnp.arange(1, key_count + 1)).max(1)
        padding = ((0, query.shape[2] - query_count), (0, key.shape[2] - key_count))
        padded_mask = jnp.pad(mask, ((0, 0), (0, 0), *padding))
        query_lengths = jnp.full(len(query), query_count)
        return _call_cudnn("PADDING", query, key, value, query_lengths, key_lengths, padded_mask)

    return _attend_per_shard(attend, query, key, value, mask, multiple=CUDNN_LENGTH_MULTIPLE)


def _call_cudnn(
    mask_type: str,
    query: Heads,
    key: Heads,
    value: Heads,
    query_lengths: Lengths,
    key_lengths: Lengths,
    mask: Mask | None = None,
) -> Heads:
    """Calls JAX's internal binding. The public one's axis order would need a copy of each cache."""
    binding = jax_internals.import_cudnn_binding()
    return binding.dot_product_attention(
        query,
        key,
        value,
        mask=mask,
        q_seqlen=jnp.maximum(query_lengths, 1),  # Older versions of cuDNN reject an empty row.
        kv_seqlen=jnp.maximum(key_lengths, 1),
        scale=query.shape[-1] ** -0.5,
        mask_type=binding.MaskType[mask_type],
        qkv_layout="BNTH",
    )


def attend_with_splash(
    query: Heads, key: Heads, value: Heads, lengths: Lengths, *, interpret: bool = False
) -> Heads:
    """Computes causal attention on a TPU with Splash attention and its fused backward kernel."""
    splash = importlib.import_module("jax.experimental.pallas.ops.tpu.splash_attention")
    block_size = choose_tpu_block_size(query.shape[2])
    block_sizes = splash.BlockSizes(
        block_q=block_size,
        block_kv=block_size,
        block_q_dkv=block_size,
        block_kv_dkv=block_size,
        use_fused_bwd_kernel=True,
    )

    def attend(query: Heads, key: Heads, value: Heads, _lengths: Lengths) -> Heads:
        _, heads, length, head_size = query.shape
        mask = splash.MultiHeadMask([splash.CausalMask((length, length))] * heads)
        kernel = splash.make_splash_mha(
            mask, block_sizes=block_sizes, head_shards=1, q_seq_shards=1, interpret=interpret
        )
        return jax.vmap(kernel)(query * head_size**-0.5, key, value)

    return _attend_per_shard(attend, query, key, value, lengths, multiple=block_size)


def choose_tpu_block_size(length: int) -> int:
    """Returns the largest block size that pads `length` by at most a quarter over the smallest."""
    padded_lengths = {size: length + -length % size for size in TPU_BLOCK_SIZES}
    limit = 1.25 * padded_lengths[TPU_BLOCK_SIZES[-1]]
    return next(size for size in TPU_BLOCK_SIZES if padded_lengths[size] <= limit)


def _attend_per_shard(
    attend: Callable[..., Heads],
    query: Heads,
    key: Heads,
    value: Heads,
    row_values: Lengths | Mask,
    multiple: int,
) -> Heads:
    """Runs `attend` on each device's rows and heads, with the lengths padded to a `multiple`.

    The compiler cannot partition a Pallas kernel. cuDNN's partitioner needs equal shardings, and
    writes a memory address into the program, so the compilation cache would always miss.
    """
    key, value = (x.repeat(query.shape[1] // x.shape[1], axis=1) for x in (key, value))
    spec = sharding.make_spec(query.shape, ("batch", "inner"))

    def pad_length(x: Heads) -> Heads:
        return jnp.pad(x, ((0, 0), (0, 0), (0, -x.shape[2] % multiple), (0, 0)))

    @functools.partial(
        jax.shard_map, in_specs=(spec, jax.P(spec[0])), out_specs=spec, check_vma=False
    )
    def attend_on_shard(heads: tuple[Heads, ...], row_values: Array) -> Heads:
        return attend(*map(pad_length, heads), row_values)[:, :, : query.shape[2]]

    return attend_on_shard((query, key, value), row_values)
