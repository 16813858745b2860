"""Singular value perturbation (Shin et al., 2026): each row attends with its own value matrices.

If a value matrix is U diag(s) V^T, a row multiplies singular value j by 1 + `scales[row, j]`. That
costs two more matmuls, and no copy of the matrix for each row.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from coconut_jax.model.architecture import Architecture
from coconut_jax.model.block import ROW_ADAPTER
from coconut_jax.model.dropout import draw_normal
from coconut_jax.model.lora import merge_adapters
from coconut_jax.model.transformer import Params
from coconut_jax.runtime.sharding import constrain

VALUE_MODULES = {"attn_c_attn", "self_attn_v_proj"}  # In GPT-2, and in the Llama family.


def get_value_columns(architecture: Architecture) -> tuple[str, slice]:
    """Returns the name of the linear layer that computes the values, and their columns in it."""
    if architecture.family == "gpt2":
        return "attn_c_attn", slice(2 * architecture.width, None)
    return "self_attn_v_proj", slice(None)


def factor_value_matrices(architecture: Architecture, backbone: Params) -> Params:
    """Returns "left" = U diag(s) and "right" = V^T of each layer, with any adapters merged."""
    (name, columns), merged = (
        get_value_columns(architecture),
        merge_adapters(architecture, backbone),
    )
    factors = {}
    for index in range(architecture.layers):
        matrix = constrain(merged[f"h_{index}"][name]["kernel"][:, columns])
        left, singular_values, right = jnp.linalg.svd(matrix, full_matrices=False)
        factors[f"layer_{index}"] = {"left": left * singular_values, "right": right}
    return factors


def perturb_values(backbone: Params, factors: Params, seeds: Array, scale: float) -> Params:
    """Returns `backbone` with the entries that make its layers perturb their values.

    Args:
        factors: The result of `factor_value_matrices`. They get no gradient.
        seeds: One for each row.
        scale: The standard deviation of the relative change of a singular value.
    """
    rank = len(factors["layer_0"]["right"])
    scales: Float[Array, "batch layer rank"] = scale * draw_normal(seeds, len(factors), rank)
    perturbed = dict(backbone)
    for index in range(len(factors)):
        noise = jax.lax.stop_gradient(factors[f"layer_{index}"]) | {"scales": scales[:, index]}
        (name,) = backbone[f"h_{index}"].keys() & VALUE_MODULES
        perturbed[f"h_{index}"] = backbone[f"h_{index}"] | {ROW_ADAPTER.format(name): noise}
    return perturbed
