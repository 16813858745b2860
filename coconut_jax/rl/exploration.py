"""The thinker of a reinforcement learning run: a trained thinker, with randomness added.

All randomness is a function of a rollout's seed. So the seed is the only thing to store, and a
replay under new weights counts it as part of the input.
"""

import dataclasses
from typing import ClassVar, Literal, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from coconut_jax.model.architecture import Architecture
from coconut_jax.model.dropout import draw_normal, fold_in
from coconut_jax.model.transformer import Params, Transformer
from coconut_jax.rl import value_noise
from coconut_jax.thinking.context import ExampleSeeds, Patch, Thoughts
from coconut_jax.thinking.parallel import think_in_parallel
from coconut_jax.thinking.rollout import Rollout
from coconut_jax.thinking.wrapper import WrapperThinker, unwrap_params
from coconut_jax.tokens.batching import Prompt

Exploration = Literal["svp", "dropout", "noise", "text"]

REFERENCE = "reference"  # The name of the frozen copy of the initial policy's parameters.
VALUE_FACTORS = "value_factors"  # The name of the result of `factor_value_matrices`.
EXPLORATION_STREAM = 2**30  # Separates these draws from the dropout masks, which fold in positions.


@runtime_checkable
class DensityThinker(Protocol):
    """A stochastic thinker whose thoughts have a probability density, which is optimized too."""

    def compute_thought_log_probs(
        self, params: Params, hidden: Thoughts, thoughts: Thoughts
    ) -> Float[Array, "batch thought"]:
        """Returns the log-density of each of `thoughts`, given the state that it was made from."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExploringThinker(WrapperThinker):
    """Runs the policy `inner`, with exploration if it gets seeds, and unchanged otherwise.

    Attributes:
        exploration: "svp" perturbs the value matrices, "dropout" applies dropout, and "noise" adds
            Gaussian noise to each thought. "text" adds nothing. The text is never perturbed.
        scale: The standard deviation, or the dropout rate.
        trains_only_values: Whether all weights except the value matrices are frozen.
        has_reference: Whether the parameters include `REFERENCE`.
    """

    exploration: Exploration
    scale: float
    trains_only_values: bool = False
    has_reference: bool = True

    derived_names: ClassVar = (REFERENCE, VALUE_FACTORS)

    @property
    def can_share_prefill(self) -> bool:
        """Whether the prefill is known not to depend on the seeds. A user's `think` is unknown."""
        is_built_in = self.inner.think.__module__.startswith("coconut_jax.")
        return is_built_in and self.exploration in ("noise", "text")

    def initial_params(self, architecture: Architecture, backbone: Params, key: Array) -> Params:
        params = self.inner.select_inference_params(
            self.inner.initial_params(architecture, backbone, key)
        )
        # The first iteration computes these entries, after the policy's weights have been loaded.
        derived_shapes = jax.eval_shape(
            lambda: self.compute_derived_params(architecture, params, self.has_reference)
        )
        return params | optax.tree.zeros_like(derived_shapes)

    def compute_derived_params(
        self, architecture: Architecture, params: Params, includes_reference: bool
    ) -> Params:
        """Returns the untrained entries that are computed from the policy's current `params`."""
        derived = {}
        if includes_reference:  # It needs buffers of its own, since the update donates them.
            derived[REFERENCE] = jax.tree.map(jnp.copy, unwrap_params(self, params))
        if self.exploration == "svp":
            backbone = self.get_backbone_params(params)
            derived[VALUE_FACTORS] = value_noise.factor_value_matrices(architecture, backbone)
        return derived

    def select_inference_params(self, params: Params) -> Params:
        return {name: params[name] for name in params if name != REFERENCE}

    def trained(self, params: Params) -> Params:
        if not self.trains_only_values:
            return self.inner.trained(unwrap_params(self, params))
        layers = {
            name: {module: {"kernel": layer[module]["kernel"]}}
            for name, layer in self.get_backbone_params(params).items()
            for module in layer.keys() & value_noise.VALUE_MODULES
        }
        return self.with_backbone({}, layers)

    def freeze_queries_and_keys(self, architecture: Architecture, params: Params) -> Params:
        """Stops the gradient of the other columns in GPT-2's matrix that holds the values."""
        if not self.trains_only_values:
            return params
        module, columns = value_noise.get_value_columns(architecture)

        def freeze_columns(path: jax.tree_util.KeyPath, x: Array) -> Array:
            if [part.key for part in path[-2:]] != [module, "kernel"]:
                return x
            is_value = jnp.zeros(x.shape[1], bool).at[columns].set(True)
            return jnp.where(is_value, x, jax.lax.stop_gradient(x))

        return jax.tree.map_with_path(freeze_columns, params)

    def think(
        self,
        model: Transformer,
        params: Params,
        prompt: Prompt,
        seeds: ExampleSeeds = None,
        patch: Patch | None = None,
    ) -> Rollout:
        model, params = self._perturb_model(model, params, seeds)
        if seeds is not None and self.exploration == "noise":
            shape = (*prompt.thinks.shape, model.architecture.width)
            noise = self.scale * draw_normal(fold_in(seeds, EXPLORATION_STREAM), *shape[1:])
            patch = (patch or Patch(jnp.zeros(shape[:2], bool), noise))._replace(noise=noise)
        return self.inner.think(model, params, prompt, seeds, patch)

    def replay_thoughts(
        self, model: Transformer, params: Params, prompt: Prompt, seeds: Array, thoughts: Thoughts
    ) -> Rollout:
        """Runs the stored `thoughts` of a `DensityThinker` as constants, in one parallel pass."""
        model, params = self._perturb_model(model, params, seeds)
        return think_in_parallel(
            model.with_params(self.get_backbone_params(params)), prompt, thoughts, seeds
        )

    def _perturb_model(
        self, model: Transformer, params: Params, seeds: ExampleSeeds
    ) -> tuple[Transformer, Params]:
        """Returns the model and the parameters that `inner` thinks with."""
        policy_params = unwrap_params(self, params)
        if seeds is not None and self.exploration == "svp":
            backbone = value_noise.perturb_values(
                self.get_backbone_params(params),
                params[VALUE_FACTORS],
                fold_in(seeds, EXPLORATION_STREAM),
                self.scale,
            )
            policy_params = self.with_backbone(policy_params, backbone)
        return model.with_dropout(self.scale if self.exploration == "dropout" else 0), policy_params
