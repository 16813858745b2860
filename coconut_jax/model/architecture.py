"""The sizes and settings of a backbone."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from coconut_jax.runtime.errors import CoconutError

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), jax.nn.gelu),
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


@dataclasses.dataclass(frozen=True)
class Architecture:
    vocabulary: int
    context: int
    width: int
    layers: int
    heads: int
    mlp_width: int
    activation: str = "gelu_new"
    tied_head: bool = True
    scale_by_layer: bool = False  # Attention scores of layer n, from 1, are divided by n.
    norm_epsilon: float = 1e-5
    embedding_dropout: float = 0.0
    attention_dropout: float = 0.0
    residual_dropout: float = 0.0
    lora_rank: int = 0  # The rank of each linear layer's LoRA adapter. 0 turns LoRA off.
    lora_alpha: float = 32.0
    lora_dropout: float = 0.0
    lora_tokens: tuple[int, ...] = ()  # The ids of the tokens whose embeddings train under LoRA.
    lora_head_rows: bool = False  # Whether those tokens' rows of an untied output head train too.
    # The index of the layer that runs at each depth. An index may repeat, which shares its weights.
    layer_order: tuple[int, ...] = ()  # By default, each layer runs once.
    family: str = "gpt2"  # Or llama, mistral, qwen2, qwen3 or ouro, which use the next fields.
    key_heads: int | None = None
    head_width: int | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: float = 10_000.0
    # Llama 3 divides a rotary frequency by `rope_factor` if it has fewer than `rope_low` periods in
    # `rope_context` positions, keeps it above `rope_high` periods, and interpolates in between.
    rope_factor: float = 1.0
    rope_low: float = 1.0
    rope_high: float = 4.0
    rope_context: int = 8192
    # The kernel size of the causal convolutions before the query, key and value projections: Canon
    # layers (Allen-Zhu, 2025). With 0, there are none.
    convolution_width: int = 0
    rotary: bool = True  # Without rotary embeddings, only the convolutions see the tokens' order.
    # Recurrent depth, in any family: see `loops.py`, and the settings of these names.
    loops: int = 0  # With 0, no layer is looped.
    min_loops: int = 0
    backprop_loops: int = 0
    prelude_layers: int = 0
    coda_layers: int = 0
    loop_norm: bool = False  # Whether each loop ends in a norm of its own.
    exit_threshold: float = 0.0  # The relative change of a state at which it has converged, or 0.
    exit_probability: float = 1.0  # Ouro: the cumulative probability at which a token exits.

    def __post_init__(self) -> None:
        for name in ("lora_tokens", "layer_order"):  # JSON stores them as lists.
            object.__setattr__(self, name, tuple(getattr(self, name)))
        if set(self.layer_indices) != set(range(self.layers)):
            raise CoconutError(
                f"--layer_order should name every layer from 0 to {self.layers - 1}, and no other. "
                f"It is {','.join(map(str, self.layer_order))}."
            )
        if self.min_loops > self.loops:
            raise CoconutError(f"--min_loops={self.min_loops} exceeds --loops={self.loops}.")
        if self.family == "ouro" and (self.prelude_layers or self.coda_layers):
            raise CoconutError("Ouro loops all layers. Drop --prelude_layers and --coda_layers.")
        if self.loops and self.core_layers < 1:
            raise CoconutError(
                f"--prelude_layers={self.prelude_layers} and --coda_layers={self.coda_layers} "
                f"leave none of the model's {len(self.layer_indices)} layer(s) to loop."
            )

    @property
    def core_layers(self) -> int:
        """The number of layer applications in one loop."""
        return len(self.layer_indices) - self.prelude_layers - self.coda_layers

    @property
    def layer_indices(self) -> Sequence[int]:
        """The index of the layer that runs at each depth, with any loop counted once."""
        return self.layer_order or range(self.layers)

    @property
    def depth(self) -> int:
        """The number of layer applications in a forward pass. Each has its own KV cache."""
        return len(self.layer_indices) + max(self.loops - 1, 0) * self.core_layers

    def get_unlooped_depth(self, depth: Array) -> Array:
        """Returns the depth that the layer at `depth` has if the core runs only once."""
        if not self.loops:
            return depth
        loop_index = jnp.clip((depth - self.prelude_layers) // self.core_layers, 0, self.loops - 1)
        return depth - loop_index * self.core_layers

    @property
    def head_size(self) -> int:
        """The width of one attention head."""
        return self.head_width or self.width // self.heads
