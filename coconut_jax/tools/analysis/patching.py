"""Activation patching: one layer's input at one thought is replaced by another question's."""

from typing import TypedDict

import numpy as np
from matplotlib.axes import Axes

from coconut_jax.inference.internals import Text, compute_reply_log_probs, compute_thought_states
from coconut_jax.inference.reasoner import EncodedPrompts, Reasoner
from coconut_jax.model.interventions import Intervention, ResidualPatch
from coconut_jax.tools.analysis.heat_map import draw_heat_map
from coconut_jax.tools.analysis.verdict import RunMapping

MAX_QUESTION_COUNT = 64
MAX_GRID_SIZE = 12  # Of more layers or thoughts, this many evenly spaced ones are patched.


class PatchingMap(TypedDict):
    examples: int
    layers: list[int]
    thoughts: list[int]
    # The mean change in the log-probability of the unpatched reply, by layer and then by thought.
    effects: list[list[float]]


def patch_activations(reasoner: Reasoner, prompts: EncodedPrompts) -> PatchingMap:
    """Patches each of `prompts` from the one before it. Later thoughts are computed again."""
    reasoner, rows = reasoner.without_skipped_loops(), prompts.rows[:MAX_QUESTION_COUNT]
    empty_patch = reasoner.pad_patch(len(rows), None)
    sources = np.roll(
        reasoner.map_rows(compute_thought_states, None, rows, empty_patch).arrays, 1, 0
    )
    tokens = reasoner.decode_greedily(prompts._replace(rows=rows), None).arrays.tokens
    lengths = (tokens >= 0).sum(1)
    replies = Text(np.maximum(tokens[:, : lengths.max()], 0), lengths)
    counts, starts = np.array([(row.thoughts, len(row.prompt)) for row in rows]).T
    shared_counts = np.minimum(counts, np.roll(counts, 1))  # They vary if the model halts.

    def score_replies(layer: int, thought: int) -> np.ndarray:
        layers = np.where(thought < shared_counts, layer, -1)
        intervention = Intervention(
            patch=ResidualPatch(layers, starts + thought, sources[:, layer, thought])
        )
        patch = empty_patch._replace(intervention=intervention)
        outputs = reasoner.map_rows(
            compute_reply_log_probs, None, rows, patch, replies, scored_token_count=lengths.max()
        )
        return np.asarray(outputs.arrays)

    layers, thoughts = (
        np.linspace(0, size - 1, min(size, MAX_GRID_SIZE)).round().astype(int).tolist()
        for size in (reasoner.model.architecture.depth, reasoner.layout.thoughts)
    )
    unpatched = score_replies(-1, 0)
    effects = [[float(np.mean(score_replies(x, y) - unpatched)) for y in thoughts] for x in layers]
    return PatchingMap(examples=len(rows), layers=layers, thoughts=thoughts, effects=effects)


def draw_patching_map(run: RunMapping, axes: Axes) -> None:
    patching = run["patching"]
    effects = np.array(patching["effects"])
    thought_labels = [index + 1 for index in patching["thoughts"]]
    draw_heat_map(axes, effects, patching["layers"], thought_labels, (0, min(effects.min(), -1)), 1)
    axes.set(xlabel="thought\ncells: change in the reply's log-probability", ylabel="layer, from 0")
