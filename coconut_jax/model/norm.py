"""LayerNorm and RMSNorm. They have a custom JVP, which leaves less to compile than autodiff."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Features = Float[Array, "... feature"]


class Norm(nn.Module):
    """RMSNorm in float32 or, if `centered` is true, LayerNorm with a bias."""

    epsilon: float
    centered: bool

    @nn.compact
    def __call__(self, x: Features) -> Features:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        # With one leading axis, the gradients of `scale` and the bias are plain column sums.
        rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
        y = _normalize(self.epsilon, self.centered, rows) * scale
        if self.centered:
            y += self.param("bias", nn.initializers.zeros, x.shape[-1:])
        return y.reshape(x.shape)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _normalize(epsilon: float, centered: bool, x: Features) -> Features:
    return _normalize_with_gain(epsilon, centered, x)[0]


@_normalize.defjvp
def _differentiate_normalize(
    epsilon: float, centered: bool, primals: tuple[Features], tangents: tuple[Features]
) -> tuple[Features, Features]:
    (normalized, gain), (tangent,) = _normalize_with_gain(epsilon, centered, *primals), tangents
    tangent *= gain
    projected = tangent - normalized * _average_features(normalized * tangent)
    return normalized, projected - _average_features(tangent) if centered else projected


def _normalize_with_gain(epsilon: float, centered: bool, x: Features) -> tuple[Features, Array]:
    """Returns `x` normalized, and the gain: 1 over its standard deviation or root mean square.

    Both means are taken of the uncentered `x`, so that one kernel computes them.
    """
    variance = _average_features(x * x)
    if centered:
        mean = _average_features(x)
        x, variance = x - mean, jnp.maximum(variance - mean * mean, 0)
    gain = jax.lax.rsqrt(variance + epsilon)
    return x * gain, gain


def _average_features(x: Features) -> Float[Array, "... 1"]:
    return x.mean(-1, keepdims=True)
