"""The flags and the printed output of `prompt`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from coconut_jax.commands.command import Command
from coconut_jax.commands.formatting import format_accuracy, format_dataset_name, format_notes
from coconut_jax.data.options import DataOptions

if TYPE_CHECKING:
    from coconut_jax.tools.prompting.prompt import PromptResults

METHODS = (
    *("direct", "zero_shot_cot", "few_shot_cot", "self_consistency", "self_ask"),
    *("least_to_most", "pal", "tree_of_thoughts", "self_refine", "soft_thinking"),
)


def format_result(result: PromptResults) -> str:
    lines = [
        f"{result['method']} with {result['model']}, on {format_dataset_name(result)}",
        f"{format_accuracy(result)}, with {result['new_tokens']:.1f} new tokens in "
        f"{result['calls']:.1f} call(s) each, {result['answer_calls']:.1f} of them answer calls.",
        f"Calls and predictions: {result['workdir']}",
    ]
    return "\n".join(lines + format_notes(result["notes"]))


COMMAND = Command(
    "Score a pretrained model under a prompting method, with no training.",
    "prompt",
    format_result,
    required=("dataset", "method"),
    optional=(
        *("model", "split", "eval_examples", "samples", "seed", "preset", "workdir", "attention"),
        *("max_new_tokens", "enable_thinking", "soft_tokens", "cold_stop", "gumbel_temperature"),
        *DataOptions.get_names(),
    ),
    defaults={
        "model": "HuggingFaceTB/SmolLM2-360M-Instruct",
        "seed": "0",
        "enable_thinking": "false",
        "preset": "paper",
    },
    own_flags={
        "method": (str, " | ".join(METHODS)),
        "split": (str, "train | validation | test. By default, test, or all of one file."),
        "samples": (int, "The samples in a vote. By default, 40, or 1 for soft_thinking."),
        "soft_tokens": (int, "soft_thinking: the most tokens in a thought. By default, 10."),
        "cold_stop": (int, "soft_thinking: low-entropy thoughts before stopping. By default, 256."),
        "gumbel_temperature": (float, "soft_thinking: add Gumbel noise, such as at 0.5."),
        "max_new_tokens": (int, "A reply's limit. By default, 192, or 4096 if it thinks."),
        "enable_thinking": (bool, "The chat template's option of that name, as in Qwen3."),
        "seed": (int, "Seeds the samples."),
        "preset": (str, "tiny selects the toy version of a generated data set."),
        "workdir": (str, "The directory for the calls. By default, one under runs/."),
    },
)
