"""Measures how the answers change when the thoughts are replaced by other vectors.

If all thoughts are replaced, the text attends only to the replacements. If one is replaced, the
later thoughts are recomputed from the replacement, which measures that thought's total effect.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

from coconut_jax.inference.intervals import (
    Accuracy,
    Difference,
    compute_accuracy,
    compute_paired_difference,
)
from coconut_jax.model.interventions import Intervention
from coconut_jax.thinking.context import Patch
from coconut_jax.tools.analysis.analyzed_run import AnalyzedRun
from coconut_jax.tools.analysis.patching import PatchingMap, patch_activations

Thoughts = Float[np.ndarray, "example thought width"]
ThoughtCounts = Int[np.ndarray, " example"]  # The number of thoughts that each example uses.
# A control maps the original thoughts to the vectors that replace them.
Control = Callable[[Thoughts, ThoughtCounts, np.random.Generator], Thoughts]


def _sample_noise(thoughts: Thoughts, counts: ThoughtCounts, rng: np.random.Generator) -> Thoughts:
    """Samples Gaussian noise with each feature's mean and standard deviation at each position."""
    return rng.normal(thoughts.mean(0), thoughts.std(0), thoughts.shape)


def _permute_examples(
    thoughts: Thoughts, counts: ThoughtCounts, rng: np.random.Generator
) -> Thoughts:
    """Permutes the examples by one random cycle, so that no example keeps its own thoughts."""
    order = rng.permutation(len(thoughts))
    return thoughts[np.roll(order, 1)][np.argsort(order)]


def _rotate_thoughts(
    thoughts: Thoughts, counts: ThoughtCounts, rng: np.random.Generator
) -> Thoughts:
    """Moves each thought one position earlier, and the first thought to the last used position."""
    indices = (np.arange(thoughts.shape[1]) + 1) % np.maximum(counts, 1)[:, None]
    return np.take_along_axis(thoughts, indices[..., None], axis=1)


CONTROLS: dict[str, Control] = {
    "themselves": lambda thoughts, counts, rng: thoughts,
    "zeros": lambda thoughts, counts, rng: np.zeros_like(thoughts),
    "mean": lambda thoughts, counts, rng: np.broadcast_to(thoughts.mean(0), thoughts.shape),
    "noise": _sample_noise,
    "another_question": _permute_examples,
    "reordered": _rotate_thoughts,
}
# The controls that are also applied to one thought at a time.
CAUSAL_CONTROLS = ("mean", "another_question")


class InterventionEffect(Accuracy, Difference):
    """The accuracy after an intervention, and its paired difference from the baseline."""

    texts_changed: int  # The number of examples whose generated text differs from the baseline's.
    vacuous: bool  # Whether the replacements equal the original vectors, as happens with pauses.


class ThoughtIntervention:
    """Evaluates the examples of a run again, with some of their thoughts replaced."""

    def __init__(self, run: AnalyzedRun) -> None:
        self._run = run
        self._reasoner = run.reasoner.with_thoughts(run.thought_count)
        prompts = self._reasoner.encode_prompts(run.examples)
        self._thoughts = self._reasoner.compute_thoughts(prompts).astype(np.float64)
        # A model with a learned stop keeps the thought count that it chose for each question.
        counts = [len(prediction["thoughts"]) for prediction in run.baseline.predictions]
        rows = [row._replace(thoughts=n) for row, n in zip(prompts.rows, counts, strict=True)]
        self._counts, self._prompts = np.array(counts), prompts._replace(rows=rows)

    def apply_control(self, control: str, thought_index: int | None = None) -> InterventionEffect:
        """Replaces thoughts by the vectors of `CONTROLS[control]`, and returns the effect.

        By default, all thoughts are replaced. With `thought_index`, only that thought is replaced,
        and the later thoughts are recomputed.
        """
        positions = np.arange(self._run.thought_count)
        vectors = CONTROLS[control](self._thoughts, self._counts, np.random.default_rng(0))
        mask = positions < self._counts[:, None]
        if thought_index is not None:
            mask &= positions == thought_index
        is_vacuous = bool(np.allclose(vectors[mask], self._thoughts[mask]))
        return self._measure_effect(Patch(mask, vectors.astype(np.float32)), is_vacuous)

    def hide_question(self) -> InterventionEffect:
        """Returns the effect if the text attends only to the thoughts and to itself."""
        patch = self._reasoner.pad_patch(len(self._counts), None)
        intervention = Intervention(blocked=(("text", "question"),))
        return self._measure_effect(patch._replace(intervention=intervention), is_vacuous=False)

    def patch_activations(self) -> PatchingMap:
        return patch_activations(self._reasoner, self._prompts)

    def _measure_effect(self, patch: Patch, is_vacuous: bool) -> InterventionEffect:
        replies = self._reasoner.generate_replies(self._prompts, patch)
        after = self._reasoner.score_replies(self._run.examples, *replies)
        before = self._run.baseline
        pairs = zip(before.predictions, after.predictions, strict=True)
        return InterventionEffect(
            **compute_accuracy(after.outcomes),
            **compute_paired_difference(before.outcomes, after.outcomes),
            texts_changed=sum(old["text"] != new["text"] for old, new in pairs),
            vacuous=is_vacuous,
        )

    def replace_all_thoughts(self) -> dict[str, InterventionEffect]:
        """Returns the effect of each of the `CONTROLS` when it replaces all thoughts at once."""
        return {control: self.apply_control(control) for control in CONTROLS}

    def replace_each_thought(self) -> dict[str, list[InterventionEffect]]:
        """Returns the effect of each of the `CAUSAL_CONTROLS` at each single thought position."""
        indices = range(self._run.thought_count)
        return {
            control: [self.apply_control(control, index) for index in indices]
            for control in CAUSAL_CONTROLS
        }
