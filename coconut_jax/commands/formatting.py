"""Formats the parts of a result that several commands print."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from coconut_jax.inference.voting import Vote, Votes
    from coconut_jax.run.results import Score


def format_score(result: Score) -> str:
    checkpoint = result["checkpoint"]
    description = "the last stage's best" if result["complete"] else "the latest"
    by_steps = [
        f"  proofs of {steps} step(s): {group['thoughts']:.2f} thought(s) used, accuracy "
        f"{group['accuracy']:.1%} on {group['examples']}"
        for steps, group in result.get("thoughts_by_steps", {}).items()
    ]
    lines = [
        f"{result['method']}, preset {result['preset']}, on {format_dataset_name(result)}",
        f"{format_accuracy(result)}, with {result['thoughts']:.3g} thought(s) and "
        f"{result['new_tokens']:.1f} new tokens each.",
        *by_steps,
        *(_format_votes(result["sampling"]) if "sampling" in result else []),
        f"Guessing baseline {result['majority']:.1%}: the commonest answer, or a random option.",
        f"Checkpoint: {description}, from update {checkpoint['step']:,} "
        f"in stage {checkpoint['stage']}.",
    ]
    return "\n".join(lines + format_notes(result["notes"]))


def format_accuracy(result: Mapping[str, Any]) -> str:
    low, high = result["interval"]
    accuracy = f"{result['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%})"
    return f"Accuracy {accuracy} on {result['examples']} examples"


def _format_votes(votes: Votes) -> list[str]:
    def format_line(name: str, vote: Vote) -> str:
        pass_rates = ", ".join(f"pass@{k} {rate:.1%}" for k, rate in vote["pass_at"].items())
        return f"  {name}: vote {vote['accuracy']:.1%}, {pass_rates}"

    return [
        f"That is a vote of {votes['samples']}, at temperature {votes['temperature']:g}. "
        "pass@k uses the correct answer to pick a sample, so it is not an accuracy.",
        format_line(f"sampler {votes['sampled']}", votes["vote"]),
        format_line("control, with only the answer sampled", votes["answer_only"]),
        f"  greedy decoding: {votes['greedy']['accuracy']:.1%}",
    ]


def format_notes(texts: list[str]) -> list[str]:
    return [f"Note: {text}" for text in texts]


def format_dataset_name(result: Mapping[str, Any]) -> str:
    name = result["title"] if result["generated"] else result["dataset"]
    return name if result["split"] == "all" else f"{name}, {result['split']} split"


def format_reply(reply: Mapping[str, Any]) -> str:
    lines = []
    for number, top_tokens in enumerate(reply["thoughts"], 1):
        tokens = ", ".join(f"{entry['token']!r} {entry['probability']:.0%}" for entry in top_tokens)
        lines.append(f"  thought {number}: {tokens}")
    return "\n".join([*lines, reply["text"]])
