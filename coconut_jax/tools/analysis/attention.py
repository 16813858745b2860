"""The facts of one question that each thought attends to."""

import re
from typing import TypedDict

import numpy as np

from coconut_jax.inference.tracing import trace_activations
from coconut_jax.runtime.console import log_message
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.tools.analysis.analyzed_run import AnalyzedRun

MAX_FACT_COUNT = 16
SENTENCE_END = re.compile(r"[.?!]\W*\Z|\n")  # Matches a token that can end a sentence.


class FactAttention(TypedDict):
    """The attention of the forward passes that compute the thoughts, for the first question."""

    facts: list[str]  # The sentences with the highest weights, in the question's order.
    weights: list[list[float]]  # By fact, and then by thought.
    fact_count: int  # All sentences of the question.
    layer: int  # From 0.


def measure_fact_attention(run: AnalyzedRun) -> FactAttention | None:
    """Sums the weights over each sentence's tokens, and averages them over a layer's heads.

    The layer is the one whose weights vary most between thoughts. The question's first token is
    left out, since pretrained models use it as an attention sink.
    """
    prompts, tokenizer = run.reasoner.encode_prompts(run.examples[:1]), run.reasoner.tokenizer
    try:
        trace = trace_activations(run.reasoner, prompts, None)
    except CoconutError as error:
        log_message(f"The attention figure is left out. {error}")
        return None
    (labels,), (attentions,), (positions,) = trace.tokens, trace.attentions, trace.thought_positions
    spans = split_sentences(labels[: positions.start - run.reasoner.layout.markers])
    # Thought i is the output of the position before its own.
    by_key = attentions[:, :, positions.start - 1 : positions.stop - 1].mean(1)
    by_key[..., 0] = 0
    weights = np.stack([by_key[..., span].sum(-1) for span in spans], axis=1)
    layer = int(weights.var(-1).sum(-1).argmax())
    shown = np.sort(np.argsort(-weights[layer].max(-1))[:MAX_FACT_COUNT])
    return FactAttention(
        facts=[tokenizer.decode(prompts.rows[0].prompt[spans[index]]).strip() for index in shown],
        weights=weights[layer, shown].astype(float).round(4).tolist(),
        fact_count=len(spans),
        layer=layer,
    )


def split_sentences(labels: list[str]) -> list[slice]:
    """Returns the token span of each sentence. The point in a number such as 2.5 ends none."""
    spans, start = [], 0
    for index, label in enumerate(labels[:-1]):
        is_decimal_point = label == "." and labels[index + 1][:1].isdigit()
        has_later_text = bool("".join(labels[index + 1 :]).strip())
        if SENTENCE_END.search(label) and has_later_text and not is_decimal_point:
            spans.append(slice(start, index + 1))
            start = index + 1
    return [*spans, slice(start, len(labels))]
