"""The inputs of the scan over thoughts, and the forward passes that it is made of.

Thought position 0 has the prompt's last token as its input. The hidden state at position i becomes
thought i, which is the input at position i + 1.
"""

from collections.abc import Callable
from typing import NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key, UInt32

from coconut_jax.model.attention import MASKED_POSITION, Cache, Positions
from coconut_jax.model.dropout import fold_in
from coconut_jax.model.interventions import Intervention
from coconut_jax.model.ops.paged_cache import paginate_cache
from coconut_jax.model.ops.saved_activations import ActivationRecorder
from coconut_jax.model.transformer import Activations, ForwardPass, Params, Transformer
from coconut_jax.runtime.errors import CoconutError, describe_value
from coconut_jax.runtime.sharding import constrain
from coconut_jax.tokens.batching import Prompt, Tensor

HiddenState = Float[Array, "batch width"]
Thoughts = Float[Array, "batch thought width"]
ExampleSeeds = UInt32[Array, " batch"] | None  # A seed for each example. None in greedy decoding.

NOISE_STREAM = 2**31  # Separates `Slot.keys` from the dropout masks, which fold in positions.


class Slot(NamedTuple):
    """One thought position, as `Thinker.between` sees it. Gradients reach `params` and `model`.

    Attributes:
        number: The thought's index, from 0.
        params: The method's own parameters.
        model: The backbone, bound to its weights. It has `embed(tokens)` and `logits(hidden)`.
        seeds: Each example's seed in this update or sample, or None in greedy decoding.
    """

    number: Int[Array, ""]
    params: Params
    model: Transformer
    seeds: ExampleSeeds

    @property
    def keys(self) -> Key[Array, " batch"] | None:
        """An RNG key for each example, or None in greedy decoding.

        It differs by example, thought and update, and not by the micro-batch or the mesh.
        """
        if self.seeds is None:
            return None
        seeds = fold_in(fold_in(self.seeds, jnp.uint32(NOISE_STREAM)), self.number)
        return jax.vmap(jax.random.key)(seeds)


FeedbackFunction = Callable[[HiddenState, Slot], HiddenState]  # From hidden state to thought.


def return_unchanged(hidden: HiddenState, slot: Slot) -> HiddenState:
    return hidden


class Patch(NamedTuple):
    """`vectors` replace the thoughts under `mask`, and `noise` shifts the rest.

    A thinker never receives an `intervention`, which inference moves into the backbone.
    """

    mask: Bool[Tensor, "batch thought"]
    vectors: Float[Tensor, "batch thought width"]
    noise: Float[Tensor, "batch thought width"] | None = None
    intervention: Intervention | None = None

    def apply(self, thoughts: Thoughts) -> Thoughts:
        noisy = thoughts if self.noise is None else thoughts + self.noise
        return jnp.where(self.mask[..., None], self.vectors, noisy)


class ThoughtContext(flax.struct.PyTreeNode):
    """Everything that the scan over thoughts depends on, as one differentiable pytree."""

    model: Transformer = flax.struct.field(pytree_node=False)  # Not bound to weights.
    feedback: FeedbackFunction = flax.struct.field(pytree_node=False)
    packed_shape: tuple[int, ...] = flax.struct.field(pytree_node=False)  # As in `Prefill`.
    backbone_params: Params
    method_params: Params
    question_cache: Cache
    positions: Positions  # The position of each thought's input, masked if the row does not use it.
    seeds: ExampleSeeds
    patch: Patch | None

    @classmethod
    def create(
        cls,
        model: Transformer,
        prompt: Prompt,
        question_cache: Cache,
        seeds: ExampleSeeds,
        patch: Patch | None,
        feedback: FeedbackFunction = return_unchanged,
        method_params: Params | None = None,
    ) -> "ThoughtContext":
        """Builds the context for the thoughts of `prompt`. `model` is bound to its weights."""
        unbound, variables = model.unbind()
        positions = prompt.length[:, None] + jnp.arange(prompt.thinks.shape[1])
        return cls(
            model=unbound,
            feedback=feedback,
            packed_shape=prompt.packed_indices.shape,
            backbone_params=unbound.prepare_params(dict(variables["params"])),
            method_params=method_params or {},
            question_cache=question_cache,
            positions=jnp.where(prompt.thinks, positions, MASKED_POSITION),
            seeds=seeds,
            patch=patch,
        )

    @property
    def indices(self) -> Int[Array, " thought"]:
        return jnp.arange(self.positions.shape[1])

    def paginate_question(self) -> "ThoughtContext":
        """Returns the context for a scan, which attends to the question at every step."""
        return self.replace(question_cache=paginate_cache(self.question_cache, *self.packed_shape))

    def run_position(
        self,
        x: HiddenState,
        index: Array,
        cache: Cache,
        saved: Activations | None = None,
        propagates_gradient: bool = True,
    ) -> ForwardPass:
        """Runs the backbone on one thought position. The hidden states have no length axis.

        Args:
            x: The input embedding at that position.
            index: The position's index, from 0.
            cache: The keys and values of the earlier thought positions.
            saved: The activations of an earlier call with the same arguments, to be reused.
            propagates_gradient: As for `ActivationRecorder`.
        """
        recorder = ActivationRecorder(propagates_gradient=propagates_gradient)
        model, past = self.model.with_params(self.backbone_params), (self.question_cache, cache)
        positions = self.positions[:, index, None]
        output = model.run_layers(
            x[:, None], positions, past, self.seeds, recorder=recorder, saved=saved
        )
        return output._replace(hidden=output.hidden[:, 0])

    def run_all_positions(self, inputs: Thoughts) -> tuple[Thoughts, Cache]:
        """Returns the hidden states and the cache of all thought positions, in one forward pass."""
        model = self.model.with_params(self.backbone_params)
        hidden, key_values = model(inputs, self.positions, (self.question_cache,), self.seeds)
        return hidden, Cache(key_values, self.positions)

    def create_slot(self, index: Array) -> Slot:
        model = self.model.with_params(self.backbone_params)
        # With sharded parameters here, XLA's partitioner gives wrong gradients on three mesh axes.
        replicated_params = jax.tree.map(constrain, self.method_params)
        return Slot(index, replicated_params, model, self.seeds)

    def make_thought(self, hidden: HiddenState, index: Array) -> HiddenState:
        """Applies the feedback function to the hidden state at `index`, and then the patch."""
        thought = self.feedback(hidden, self.create_slot(index))
        if getattr(thought, "shape", None) != hidden.shape:
            raise CoconutError(
                f"between should return an array of shape {hidden.shape}, "
                f"not {describe_value(thought)}."
            )
        thought = constrain(thought, "batch")
        if self.patch is None:
            return thought
        return jax.tree.map(lambda x: x[:, index], self.patch).apply(thought)

    def make_all_thoughts(self, hidden: Thoughts) -> Thoughts:
        thoughts = jax.vmap(self.make_thought, in_axes=(1, 0), out_axes=1)(hidden, self.indices)
        return constrain(thoughts, "batch")
