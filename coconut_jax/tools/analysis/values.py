"""Computes the node values of the Coconut paper.

The value of a concept after a number of thoughts is the probability that it is the first concept
in the next reasoning step.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from coconut_jax.data.example import Example
from coconut_jax.data.tasks.question_graph import QuestionGraph
from coconut_jax.inference.reasoner import Reasoner
from coconut_jax.model.transformer import Params, Transformer
from coconut_jax.thinking.rollout import read_text
from coconut_jax.thinking.thinker import Thinker
from coconut_jax.tokens.batching import Prompt

NodeValues = dict[str, float]  # The value of each concept of one question.


def compute_continuation_probabilities(
    model: Transformer,
    thinker: Thinker,
    _: None,
    params: Params,
    prompt: Prompt,
    suffix: Int[Array, "batch suffix"],
    texts: Int[Array, "batch candidate text"],
    score_mask: Bool[Array, "batch candidate text"],
) -> Float[Array, "batch candidate"]:
    """Returns, for each of `texts`, the product of the probabilities of its `score_mask` tokens.

    Each text follows the thoughts and `suffix`. The thoughts are computed once for all texts.
    """
    rollout = thinker.with_fixed_count().think(model, params, prompt)
    backbone = model.with_params(thinker.get_backbone_params(params))

    def score_candidate(candidate: tuple[Array, Array]) -> Array:
        text, mask = candidate
        hidden, _ = read_text(backbone, rollout, jnp.concatenate([suffix, text[:, :-1]], axis=1))
        logits = backbone.logits(hidden[:, suffix.shape[1] :])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, text)
        return jnp.exp(-losses.sum(1, where=mask))

    return jax.lax.map(score_candidate, (texts.swapaxes(0, 1), score_mask.swapaxes(0, 1))).T


def get_step_prefix(question_graph: QuestionGraph, thought_count: int, terse: bool) -> str:
    """Returns the teacher-forced words that precede the first concept of the next step."""
    return "" if terse else "Every" if thought_count else f"{question_graph.person} is a"


def compute_node_values(
    reasoner: Reasoner,
    examples: Sequence[Example],
    question_graphs: Sequence[QuestionGraph],
    terse: bool,
) -> list[NodeValues]:
    """Returns, for each of `examples`, the value of each concept after the reasoner's thoughts."""
    tokenizer, candidates = reasoner.tokenizer, []
    for question_graph in question_graphs:
        prefix = get_step_prefix(question_graph, reasoner.layout.thoughts, terse)
        texts = [f"{prefix} {concept}".lstrip() for concept in question_graph.concepts]
        prefix_tokens, *encoded = tokenizer.encode([prefix, *texts])
        candidates.append([(len(prefix_tokens), tokens) for tokens in encoded])
    length = max(len(tokens) for row in candidates for _, tokens in row)
    padded = np.zeros((len(question_graphs), max(map(len, candidates)), length), np.int32)
    score_mask = np.zeros(padded.shape, bool)
    for i, row in enumerate(candidates):
        for j, (prefix_length, tokens) in enumerate(row):
            padded[i, j, : len(tokens)] = tokens
            score_mask[i, j, prefix_length : len(tokens)] = True
    rows = reasoner.encode_prompts(examples).rows
    probabilities = reasoner.map_rows(
        compute_continuation_probabilities, None, rows, padded, score_mask, new_token_count=length
    ).arrays
    return [
        dict(zip(question_graph.concepts, values.tolist(), strict=False))
        for question_graph, values in zip(question_graphs, probabilities, strict=True)
    ]
