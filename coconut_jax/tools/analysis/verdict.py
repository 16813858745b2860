"""Builds the report's summary sentences and warnings from the analysis of a run."""

from collections.abc import Mapping
from typing import Any

RunMapping = Mapping[str, Any]  # A `RunAnalysis`.

SMALL_ACCURACY_DROP = 0.05  # A smaller drop in accuracy is reported as "only a little".
AUC_THRESHOLD = 0.6  # An AUC whose confidence interval is above this is clearly better than chance.
MIN_EVIDENCE_QUESTION_COUNT = 20  # A thought that is measured on fewer questions is not evidence.


def summarize_run(run: RunMapping) -> list[str]:
    """Returns the sentences of the verdict on `run`, with the main conclusion first."""
    return [
        _describe_controls(run),
        *_describe_first_thought(run),
        _describe_accuracy(run),
        *_describe_search(run),
        *_describe_counterfactuals(run),
        *_describe_longer_proofs(run),
    ]


def _format_difference(control: dict[str, Any]) -> str:
    low, high = (100 * bound for bound in control["difference_interval"])
    return f"{100 * control['difference']:+.1f} points ({low:+.1f} to {high:+.1f})"


def _describe_controls(run: RunMapping) -> str:
    """Returns a sentence on whether the model uses its thoughts, based on two controls.

    The mean removes all information about the question, so it tests whether the thoughts are
    needed. Another question's thoughts give wrong information, so they test whether they are read.
    """
    if not (controls := run["controls"]):
        return "This model has no thoughts."
    if run["pauses"]:
        return (
            "This model has pauses, which are the same for every question and so carry no "
            "information about it. Replacing them by zeros changes accuracy by "
            f"{_format_difference(controls['zeros'])}."
        )
    mean, swapped = controls["mean"], controls["another_question"]
    needs_thoughts, reads_thoughts = (
        control["difference_interval"][1] < 0 for control in (mean, swapped)
    )
    if needs_thoughts and reads_thoughts:
        is_small_drop = min(-mean["difference"], -swapped["difference"]) < SMALL_ACCURACY_DROP
        qualifier = ", but only a little" if is_small_drop else ""
        conclusion = f"This model uses its thoughts{qualifier}"
    elif reads_thoughts:
        conclusion = "This model reads its thoughts, but is not shown to need them"
    elif needs_thoughts:
        conclusion = "This model needs vectors like its thoughts, but is not shown to need its own"
    else:
        conclusion = (
            "There is no evidence that this model's accuracy depends on what its thoughts hold"
        )
    return (
        f"{conclusion}: accuracy changes by {_format_difference(mean)} with their mean in their "
        f"place, and by {_format_difference(swapped)} with another question's."
    )


def _describe_first_thought(run: RunMapping) -> list[str]:
    effects = run["causal"]["another_question"] if run["causal"] and not run["pauses"] else []
    if len(effects) < 2:
        return []
    return [
        "If only the first thought is replaced by another question's, and the later thoughts are "
        f"recomputed from it, accuracy changes by {_format_difference(effects[0])}."
    ]


def _describe_accuracy(run: RunMapping) -> str:
    (low, high), shortcut = run["interval"], run["shortcuts"]
    sentence = (
        f"It scores {run['accuracy']:.1%} ({low:.1%} to {high:.1%}) on {run['examples']:,} "
        f"questions of {run['title']}, where the guessing baseline is {run['majority']:.1%}."
    )
    if not shortcut:
        return sentence
    verb = "beats" if low > shortcut["accuracy"] else "does not clearly beat"
    rule = f"the best rule that {shortcut['kind']}"
    return f"{sentence} The model {verb} the {shortcut['accuracy']:.1%} of {rule}."


def _describe_search(run: RunMapping) -> list[str]:
    """Returns a sentence on the evidence for search, or no sentence if it was not measured.

    Dead ends must rank above every control group, because a model could encode only depth, or only
    reachability.
    """
    if not (evidence := run["evidence"]):
        return []
    aucs_by_thought = {
        row["thought"]: aucs
        for row in evidence["trained"]
        if (aucs := row["dead_ends_above"]).get("decoy", {}).get("questions", 0)
        >= MIN_EVIDENCE_QUESTION_COUNT
    }
    if not aucs_by_thought:
        return ["Too few of these graphs have dead ends to tell whether the model searches."]
    significant_thoughts = [
        str(thought)
        for thought, aucs in aucs_by_thought.items()
        if min(auc["interval"][0] for auc in aucs.values()) > AUC_THRESHOLD
    ]

    def format_lowest_aucs(thoughts: list[dict[str, Any]]) -> str:
        included = (row["dead_ends_above"] for row in thoughts if row["thought"] in aucs_by_thought)
        return ", ".join(f"{min(auc['mean'] for auc in aucs.values()):.2f}" for aucs in included)

    conclusion = (
        f"Thought(s) {', '.join(significant_thoughts)} hold dead ends of their depth, "
        "as a search does"
        if significant_thoughts
        else "No thought is shown to hold dead ends, as a search would"
    )
    label, untrained = evidence["untrained_label"], evidence["untrained"]
    untrained_text = f" ({label}: {format_lowest_aucs(untrained)})" if untrained else ""
    return [
        f"{conclusion}: in thought(s) {', '.join(map(str, aucs_by_thought))}, their lowest AUC "
        f"against any control group is {format_lowest_aucs(evidence['trained'])}{untrained_text}."
    ]


def _describe_counterfactuals(run: RunMapping) -> list[str]:
    if not (pairs := run["counterfactuals"]):
        return []
    return [
        f"It gets both questions of {pairs['both']['accuracy']:.1%} of the counterfactual pairs "
        "right. A rule that ignores the queried person gets 0%, and random guessing gets 25%."
    ]


def _describe_longer_proofs(run: RunMapping) -> list[str]:
    longer_groups = [group for group in run["by_length"] if group["longer_than_training"]]
    return [
        f"On proofs of {group['steps']} steps, longer than any in training, it scores "
        f"{group['accuracy']:.1%}."
        for group in longer_groups[:1]
    ]


def list_warnings(run: RunMapping) -> list[str]:
    conditions = {
        "This run is not complete. Its latest checkpoint is used.": not run["complete"],
        "This run was imported. Its curriculum is inferred from its thought count.": (
            run["preset"] == "imported"
        ),
        f"This is the {run['preset']} preset: its results are not those of GPT-2.": (
            run["preset"] in ("tiny", "small")
        ),
        "The kinds of output, the frontier, the search tree, parallelism, height and "
        "counterfactual pairs need a ProsQA-style graph, which these questions lack.": (
            not run["graphs"]
        ),
        "The controls, the search tree, parallelism, height and the thoughts' tokens need "
        "thoughts, which this checkpoint lacks.": not run["controls"],
        "The untrained model is not shown, since its pretrained weights cannot be found.": (
            run["evidence"] and not run["evidence"]["untrained"]
        ),
        "No evaluated proof is longer than those in training. Pass longer ones with --dataset.": (
            not any(group["longer_than_training"] for group in run["by_length"])
        ),
    }
    return [*run["notes"], *(note for note, applies in conditions.items() if applies)]
