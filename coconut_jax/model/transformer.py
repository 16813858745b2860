"""The backbone as a pure function, with the layers of GPT-2 or of the Llama family."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, UInt32

from coconut_jax.model.architecture import Architecture
from coconut_jax.model.attention import Cache, LayerCaches, Positions
from coconut_jax.model.block import Block, LayerContext, Params
from coconut_jax.model.dropout import DropoutSeeds, drop_features, fold_in
from coconut_jax.model.gpt2 import Gpt2Block
from coconut_jax.model.interventions import INTERVENTION
from coconut_jax.model.layer_stack import (
    LayerHook,
    LayerInputs,
    LayerStack,
    Span,
    create_spans,
    split_outputs,
)
from coconut_jax.model.llama import LlamaBlock, compute_rotation
from coconut_jax.model.loops import create_loop_params, create_looped_spans
from coconut_jax.model.norm import Norm
from coconut_jax.model.ops.layer_ops import Backend, LayerOps
from coconut_jax.model.ops.matmul import einsum, get_precision
from coconut_jax.model.ops.packing import Packing
from coconut_jax.model.ops.saved_activations import ActivationRecorder, SavedActivations
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.runtime.sharding import constrain, gather_weight

SPANS = "spans"  # The entry of the parameters that `prepare_params` puts in place of the layers.
BACKBONE_NAME = re.compile(
    r"wte|wpe|h_\d+|ln_f|lm_head|lora_(head_)?rows|loop_(adapter|norm|count)|early_exit_gate"
    r"|backbone_intervention"
)


class Activations(NamedTuple):
    inputs: SavedActivations  # The input of the first layer, if learned positions are added to it.
    layers: tuple[Any, ...]  # The `SavedActivations` of each span.


class ForwardPass(NamedTuple):
    hidden: Float[Array, "batch length width"]  # The last hidden states, after the final norm.
    key_values: LayerCaches  # The cache entries of these tokens.
    activations: Activations | None


class Embedding(nn.Embed):
    embedding_init: nn.initializers.Initializer = nn.initializers.zeros

    def gather_table(self, dtype: str = "float32") -> Float[Array, "row width"]:
        """Returns the table in `dtype`, gathered over the fsdp axis."""
        return gather_weight(self.embedding.astype(dtype), "", "embedding")

    def __call__(self, inputs: Int[Array, "batch ..."]) -> Float[Array, "batch ... width"]:
        return constrain(jnp.take(self.gather_table(), inputs, axis=0), "batch")


class Transformer(nn.Module):
    """A decoder-only transformer from input embeddings to last hidden states.

    Its weights come from `model/weights/`. The modules' own initializers are constants, since Flax
    traces an initializer each time that it checks a parameter's shape.

    Attributes:
        dtype: The precision of matmuls. Parameters, the residual stream, norms and softmax are
            always float32.
        backend: The implementations of matmuls and attention.
        remat: Whether the backward pass recomputes each layer's activations.
    """

    architecture: Architecture
    dtype: str = "float32"
    backend: Backend = Backend()
    remat: bool = False

    def setup(self) -> None:
        architecture, width = self.architecture, self.architecture.width
        is_gpt2 = architecture.family == "gpt2"
        self.wte = Embedding(architecture.vocabulary, width)
        self.wpe = Embedding(architecture.context, width) if is_gpt2 else None
        if self.is_initializing():  # Otherwise `LayerStack` gets the layers' weights.
            self.h = [create_block(architecture) for _ in range(architecture.layers)]
        self.ln_f = Norm(architecture.norm_epsilon, centered=is_gpt2)
        is_tied = architecture.tied_head
        self.lm_head = self.wte if is_tied else Embedding(architecture.vocabulary, width)
        # Under LoRA, these are added to the frozen rows of `lora_tokens`.
        if architecture.lora_tokens:
            self.lora_rows = Embedding(len(architecture.lora_tokens), width)
        if architecture.lora_head_rows:
            self.lora_head_rows = Embedding(len(architecture.lora_tokens), width)

    def embed(self, tokens: Int[Array, "..."]) -> Float[Array, "... width"]:
        """Returns the input embeddings of `tokens`, without positions."""
        embeddings = self.wte(tokens)
        if lora_tokens := self.architecture.lora_tokens:
            one_hot = (tokens[..., None] == jnp.array(lora_tokens)).astype(jnp.float32)
            embeddings += einsum("...r,rd->...d", one_hot, self.lora_rows.gather_table())
        return embeddings

    def __call__(self, *arguments: Any, **options: Any) -> tuple[Array, LayerCaches]:
        """Returns the hidden states and the cache entries of `run_layers`."""
        return self.run_layers(*arguments, **options)[:2]

    def run_layers(
        self,
        embeddings: Float[Array, "batch length width"],
        positions: Positions,
        past: Sequence[Cache] = (),
        seeds: UInt32[Array, " batch"] | None = None,
        packing: Packing | None = None,
        layer_hook: LayerHook | None = None,
        output_slots: Int[Array, "shard output"] | None = None,
        recorder: ActivationRecorder | None = None,
        saved: Activations | None = None,
    ) -> ForwardPass:
        """Runs all layers on `embeddings`.

        Args:
            embeddings: The inputs: token embeddings or thoughts.
            positions: Their positions.
            past: The caches to attend to. They are never modified.
            seeds: Each row's dropout seed. None turns dropout off.
            packing: With it, only attention computes on padding.
            layer_hook: Reads or replaces each layer's input.
            output_slots: Slots of `packing`. With them, the hidden states have their axes.
            recorder: If set, the activations are recorded with copies of it.
            saved: The activations of an earlier call with the same inputs, to be reused.
        """
        architecture = self.architecture
        ops = LayerOps(self.backend, self.dtype, architecture.width, positions, packing, (), None)
        ops = ops.replace(intervention=self.variables["params"].get(INTERVENTION))
        input_recorder = recorder and recorder.restart(saved and saved.inputs)
        has_rotation = architecture.rotary and not self.wpe
        rotation = compute_rotation(architecture, ops.pack(positions)) if has_rotation else None
        if self.wpe:  # Only padding can exceed the context: longer examples are rejected earlier.
            embeddings += self.wpe(jnp.minimum(positions, architecture.context - 1))
            embeddings = input_recorder(embeddings) if input_recorder else embeddings
        x, dropout_seeds = ops.pack(embeddings), None
        past_positions = [cache.positions for cache in past]
        if seeds is not None:
            dropout_seeds = DropoutSeeds.create(
                architecture, seeds, positions, past_positions, packing
            )
            x = drop_features(x, architecture.embedding_dropout, fold_in(dropout_seeds.tokens, 0))

        context = LayerContext(ops, jnp.int32(0), rotation, dropout_seeds)
        if self.is_initializing():
            self.h[0](x, context)
        block = create_block(architecture)
        stack = LayerStack(block, context, past_positions, recorder, layer_hook, self.remat)
        inputs = LayerInputs([cache.layers for cache in past], saved and saved.layers)
        x, (key_values, recorded) = stack.run(self._get_spans(), x, 0, inputs, output_slots)
        # Ouro's final norm is inside the loop.
        x = x if architecture.family == "ouro" and architecture.loops else self.ln_f(x)
        hidden = ops.unpack(x) if output_slots is None else x
        activations = None
        if input_recorder:
            activations = Activations(
                SavedActivations.concatenate(input_recorder.recorded), recorded
            )
        return ForwardPass(constrain(hidden, "batch"), key_values, activations)

    @nn.nowrap
    def list_by_depth(self, outputs: Sequence[Any]) -> list[Any]:
        """Splits the `outputs` of all spans, such as their activations, into one for each depth."""
        return split_outputs(self._get_spans(), outputs)

    @nn.nowrap
    def _get_spans(self) -> tuple[Span, ...]:
        return tuple(self.prepare_params(dict(self.variables["params"]))[SPANS])

    def logits(self, hidden: Float[Array, "... width"]) -> Float[Array, "... vocabulary"]:
        """Applies the output head to `hidden`."""
        architecture, table = self.architecture, self.lm_head.gather_table(self.dtype)
        logits = self.backend.compute_logits(hidden.astype(self.dtype), table)
        if architecture.lora_tokens and (architecture.tied_head or architecture.lora_head_rows):
            trained_rows = self.lora_rows if architecture.tied_head else self.lora_head_rows
            offsets = einsum("...d,rd->...r", hidden, trained_rows.gather_table())
            # These additions fuse. A scatter would copy all logits.
            for row, token in enumerate(architecture.lora_tokens):
                logits += (jnp.arange(logits.shape[-1]) == token) * offsets[..., row, None]
        return constrain(logits, "batch", *[None] * (logits.ndim - 2), "vocabulary")

    @nn.nowrap
    def prepare_params(self, params: Params) -> Params:
        """Returns `params` with the layers in `SPANS`, and their linear layers in `dtype`.

        Every forward pass needs that form. Call this before a loop, which then copies nothing.
        """
        if SPANS in params:
            return params
        others = dict(params)
        layers = [
            {
                name: optax.tree.cast(module, self.dtype) if "kernel" in module else module
                for name, module in others.pop(f"h_{index}").items()
            }
            for index in range(self.architecture.layers)
        ]
        ordered = [layers[index] for index in self.architecture.layer_indices]
        unroll = self.backend.unrolls_layers
        if self.architecture.loops:
            return others | {SPANS: create_looped_spans(self.architecture, ordered, others, unroll)}
        return others | {SPANS: create_spans(ordered, unroll)}

    @nn.nowrap
    def use_matmul_precision(self) -> contextlib.AbstractContextManager[None]:
        """Under float32, every matmul traced in this context is exact, and not TF32 or bfloat16.

        That includes the matmuls of the optimizer and of a method's own layers.
        """
        return jax.default_matmul_precision("highest" if get_precision(self.dtype) else None)

    @nn.nowrap
    def with_dropout(self, rate: float) -> "Transformer":
        """Returns the unbound model with `rate` as its dropout rates, and no dropout in LoRA."""
        names = "embedding_dropout", "attention_dropout", "residual_dropout"
        rates: dict[str, Any] = dict.fromkeys(names, rate) | {"lora_dropout": 0.0}
        return self.clone(architecture=dataclasses.replace(self.architecture, **rates))

    @nn.nowrap
    def with_unrolled_layers(self) -> "Transformer":
        """Returns the model for decoding, where a scan's copy of the weights would dominate."""
        return self.clone(backend=dataclasses.replace(self.backend, unrolls_layers=True))

    @nn.nowrap
    def with_params(self, params: Params) -> "Transformer":
        """Returns the model bound to `params`, to be called inside a traced function."""
        return self.bind({"params": params})


def create_block(architecture: Architecture) -> Block:
    block_class = Gpt2Block if architecture.family == "gpt2" else LlamaBlock
    return block_class(architecture, parent=None)


def is_backbone_name(name: str) -> bool:
    """Returns whether a `Transformer` has parameters under this top-level name."""
    return bool(BACKBONE_NAME.fullmatch(name))


@functools.cache
def compute_param_shapes(architecture: Architecture) -> Params:
    """Returns the shapes of all parameters. Layers have equal shapes, so only one is traced."""

    def use_all_params(model: Transformer) -> Array:
        zeros = jnp.zeros((1, 1), int)
        return model.logits(model(model.embed(zeros), zeros)[0])

    unlooped = dataclasses.replace(architecture, loops=0, min_loops=0)
    one_layer = Transformer(dataclasses.replace(unlooped, layers=1, layer_order=()))
    variables = jax.eval_shape(lambda: one_layer.init(jax.random.key(0), method=use_all_params))
    shapes = dict(variables["params"]) | jax.eval_shape(lambda: create_loop_params(architecture))
    layers = {f"h_{index}": shapes["h_0"] for index in range(architecture.layers)}
    return jax.tree.map(lambda x: x, shapes | layers)  # This copies the shared dictionaries.


def unroll_layers(architecture: Architecture, params: Params) -> tuple[Architecture, Params]:
    """Returns the same model with a copy of a layer's weights for each depth at which it runs."""
    if architecture.loops or not architecture.rotary:
        raise CoconutError("transformers has no model with --loops or --norotary to export to.")
    layers = {f"h_{depth}": params[f"h_{i}"] for depth, i in enumerate(architecture.layer_indices)}
    unrolled = dataclasses.replace(architecture, layers=architecture.depth, layer_order=())
    return unrolled, params | layers
