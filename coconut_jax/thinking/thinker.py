"""The part of a method that runs on the device: its parameters, its thoughts and its loss."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from coconut_jax.model import lora, transformer
from coconut_jax.model.architecture import Architecture
from coconut_jax.model.loop_exit import compute_gate_losses, get_loop_cache
from coconut_jax.model.ops.packing import gather_tokens
from coconut_jax.model.transformer import Params, Transformer, is_backbone_name
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.thinking.context import ExampleSeeds, HiddenState, Patch, Slot
from coconut_jax.thinking.halting import HaltingRule
from coconut_jax.thinking.rollout import Rollout, read_joined_rows, read_text, think
from coconut_jax.tokens.batching import Batch, Prompt


class Term(NamedTuple):
    """A term of the loss. It is summed over micro-batches, so divide it by one of the `Totals`."""

    value: Float[Array, ""]
    weight: float | Float[Array, ""] = 1.0


class Metric(NamedTuple):
    """A value that is logged, but not added to the loss. It is summed over micro-batches too."""

    value: Float[Array, ""]


class Totals(NamedTuple):
    """Counts over all micro-batches of an update."""

    tokens: Int[Array, ""]  # Target tokens.
    examples: Int[Array, ""]
    thoughts: Int[Array, ""]
    view_tokens: dict[str, Int[Array, ""]]  # By the name of the view.

    @classmethod
    def from_batches(cls, batches: Batch) -> "Totals":
        return cls(
            tokens=jnp.sum(batches.scored_indices >= 0),
            examples=jnp.sum(batches.real),
            thoughts=jnp.sum(batches.prompt.thinks),
            view_tokens={name: jnp.sum(view.length) for name, view in batches.views.items()},
        )


@dataclasses.dataclass(frozen=True)
class Lesson:
    """The inputs of a loss function, for one micro-batch.

    Attributes:
        thinker: The stage's thinker.
        model: The backbone, not bound to weights.
        params: The parameters of the backbone and of the method.
        batch: The micro-batch.
        seeds: Each example's dropout seed, or None for no dropout.
        totals: The denominators for the terms of the loss.
        step: The number of this update, from 1, as in metrics.jsonl.
    """

    thinker: "Thinker"
    model: Transformer
    params: Params
    batch: Batch
    seeds: ExampleSeeds
    totals: Totals
    step: int | Int[Array, ""] = 1

    @functools.cached_property
    def backbone(self) -> Transformer:
        """The model that generates the text, bound to its weights."""
        return self.model.with_params(self.thinker.get_backbone_params(self.params))

    @functools.cached_property
    def rollout(self) -> Rollout:
        """The prefill and the thoughts. In training, the layout alone decides their number."""
        thinker = self.thinker.with_fixed_count()
        return thinker.think(self.model, self.params, self.batch.prompt, self.seeds)

    def compute_text_loss(self) -> "Terms":
        """Implements `text_loss`. A subclass can score other text."""
        model, batch = self.backbone, self.batch
        has_gate = model.architecture.family == "ouro"
        if batch.joined and self.thinker.is_plain_without_thoughts and not has_gate:
            hidden = read_joined_rows(model, batch, self.seeds)
            losses = _compute_packed_losses(model, hidden, batch.text, batch.scored_indices)
        else:
            losses = compute_token_losses(model, self.rollout, batch, self.seeds)
        return {"text": Term(losses.sum() / self.totals.tokens)}


Terms = dict[str, Term | Metric]
Loss = Callable[[Lesson], Terms]


def text_loss(lesson: Lesson) -> Terms:
    """Returns Coconut's loss: the mean cross-entropy of the tokens that follow the thoughts."""
    return lesson.compute_text_loss()


def stack_views(
    batch: Batch, names: Sequence[str]
) -> tuple[Int[Array, "batch view token"], Int[Array, "batch view"], int]:
    """Returns the padded tokens of the views `names`, their lengths, and one shard's capacity."""
    views = [batch.view(name) for name in names]
    length = max(view.tokens.shape[1] for view in views)
    padded = [jnp.pad(view.tokens, ((0, 0), (0, length - view.tokens.shape[1]))) for view in views]
    capacity = sum(view.packed_indices.shape[1] for view in views)
    return jnp.stack(padded, axis=1), jnp.stack([view.length for view in views], axis=1), capacity


def compute_token_losses(
    model: Transformer, rollout: Rollout, batch: Batch, seeds: ExampleSeeds = None
) -> Float[Array, "shard token"]:
    """Returns the cross-entropy at each of `batch.scored_indices`, and 0 at their padding.

    For a model with an exit gate, it is the loss of `compute_gate_losses`.
    """
    hidden, cache = read_text(model, rollout, batch.text[:, :-1], seeds)

    def compute_losses(hidden: Array) -> Array:
        return compute_cross_entropy(model, hidden, batch.text, batch.scored_indices)

    if (loops := get_loop_cache(cache)).states is None:
        return compute_losses(hidden)
    return compute_gate_losses(loops, compute_losses, batch.scored_indices)


def compute_cross_entropy(
    model: Transformer,
    hidden: Float[Array, "batch text width"],
    targets: Int[Array, "batch text"],
    indices: Int[Array, "shard token"],
) -> Float[Array, "shard token"]:
    """Returns the cross-entropy of `targets` at `indices`. Logits are computed only there.

    Args:
        model: The backbone, bound to its weights.
        hidden: The last layer's hidden states. Hidden state i predicts target i.
        targets: The token ids.
        indices: The indices into each shard's flattened rows, padded with -1, whose loss is 0.
    """
    packed_hidden = gather_tokens(hidden, indices, len(indices))
    return _compute_packed_losses(model, packed_hidden, targets, indices)


def _compute_packed_losses(
    model: Transformer,
    hidden: Float[Array, "shard token width"],
    targets: Int[Array, "batch text"],
    indices: Int[Array, "shard token"],
) -> Float[Array, "shard token"]:
    targets = gather_tokens(targets, indices, len(indices))
    losses = optax.softmax_cross_entropy_with_integer_labels(model.logits(hidden), targets)
    return jnp.where(indices >= 0, losses, 0)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Thinker:
    """The base class of a method's device code. Its defaults implement Coconut.

    Most subclasses override only `own_params` and `between`. JAX hashes the thinker to cache
    compiled code, so a subclass with fields must be a frozen dataclass too.

    Attributes:
        loss: A function from a `Lesson` to named `Term`s and `Metric`s.
        ignores_halting: Whether all of the layout's thoughts are used, despite `should_halt`.
        backbone_count: The backbones that one update differentiates, for estimating its memory.
        feeds_back: False if the thoughts are the same for every question.
        keeps_last_thought: False if `should_halt` rejects the thought that is made from its input.
        is_stochastic: Whether sampling uses the thinker's own randomness, through `Slot.keys`,
            instead of adding noise to its thoughts.

    Example:
        class Scaled(Thinker):
            def own_params(self, architecture, key):
                return {"gain": jnp.ones(architecture.width)}

            def between(self, hidden, slot):
                return hidden * slot.params["gain"]
    """

    loss: Loss = text_loss
    ignores_halting: bool = False

    backbone_count: ClassVar[int] = 1
    feeds_back: ClassVar[bool] = True
    keeps_last_thought: ClassVar[bool] = True
    is_stochastic: ClassVar[bool] = False

    def __eq__(self, other: object) -> bool:
        """Compares all attributes, so that a subclass's `__init__` cannot hide one from JAX."""
        return type(self) is type(other) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((type(self), self.loss))

    def own_params(self, architecture: Architecture, key: Array) -> Params:
        """Returns the initial values of the method's own parameters, as nested dictionaries."""
        return {}

    def between(self, hidden: HiddenState, slot: Slot) -> HiddenState:
        """The feedback function: returns the thought that is made from the state `hidden`."""
        return hidden

    def should_halt(self, hidden: HiddenState, slot: Slot) -> Bool[Array, " batch"]:
        """Returns, for each row, whether the thought made from `hidden` is its last.

        It applies only outside of training, and the layout's thought count stays the maximum.
        """
        return jnp.zeros(len(hidden), bool)

    def trained(self, params: Params) -> Params:
        """Returns the entries of `params` that are trained. The others get no optimizer state."""
        return params

    def select_inference_params(self, params: Params) -> Params:
        """Returns the entries of `params` that inference needs, for `load` and `export`."""
        return params

    def initial_params(self, architecture: Architecture, backbone: Params, key: Array) -> Params:
        """Returns all initial parameters: by default, `backbone` merged with `own_params`."""
        method_params = self.own_params(architecture, key)
        if clashes := list(filter(is_backbone_name, method_params)):
            raise CoconutError(f"The backbone has a parameter {clashes[0]!r}. Rename the method's.")
        return backbone | jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), method_params)

    def get_backbone_params(self, params: Params) -> Params:
        """Returns the weights of the model that generates the text."""
        return {name: value for name, value in params.items() if is_backbone_name(name)}

    def with_backbone(self, params: Params, backbone: Params) -> Params:
        """Returns `params`, with `backbone` as the weights of the model that generates the text."""
        return params | backbone

    def think(
        self,
        model: Transformer,
        params: Params,
        prompt: Prompt,
        seeds: ExampleSeeds = None,
        patch: Patch | None = None,
    ) -> Rollout:
        """Prefills the question and computes the thoughts. `model` is not yet bound to `params`."""
        own = {name: value for name, value in params.items() if not is_backbone_name(name)}
        model = model.with_params(self.get_backbone_params(params))
        rule = HaltingRule(self.should_halt, self.keeps_last_thought) if _can_halt(self) else None
        return think(
            model, prompt, seeds, between=self.between, own_params=own, patch=patch, halting=rule
        )

    @property
    def is_plain_without_thoughts(self) -> bool:
        """Whether `think` is only the backbone's prefill if no row has thoughts."""
        return type(self).think is Thinker.think

    def with_fixed_count(self) -> "Thinker":
        """Returns a thinker that uses every thought of the layout, and never halts early."""
        return dataclasses.replace(self, ignores_halting=True) if _can_halt(self) else self


def _can_halt(thinker: Thinker) -> bool:
    return type(thinker).should_halt is not Thinker.should_halt and not thinker.ignores_halting


COCONUT = Thinker()


def replace_loss(thinker: Thinker, loss: Loss) -> Thinker:
    """Returns a copy with `loss`. Unlike `dataclasses.replace`, it allows any `__init__`."""
    result = copy.copy(thinker)
    object.__setattr__(result, "loss", loss)
    return result


def select_trained_params(thinker: Thinker, architecture: Architecture, params: Params) -> Params:
    """Returns the parameters that `thinker` trains, without the weights that LoRA freezes."""
    trained = thinker.trained(params)
    return lora.select_trainable(trained) if architecture.lora_rank else trained


@functools.cache
def compute_param_shapes(thinker: Thinker, architecture: Architecture) -> Params:
    def initialize_params(backbone: Params) -> Params:
        return thinker.initial_params(architecture, backbone, jax.random.key(0))

    return jax.eval_shape(initialize_params, transformer.compute_param_shapes(architecture))
