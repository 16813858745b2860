"""The definition of a command, and the flags that several commands share. It imports no JAX."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from coconut_jax.data.options import DataOptions
from coconut_jax.methods.catalog import PACKAGE_METHODS
from coconut_jax.methods.settings import NULLABLE_SETTINGS, Settings
from coconut_jax.runtime.flags import get_scalar_type

# A flag's type and help text. A flag whose type allows None accepts the value "none".
Flag = tuple[Any, str]

# Importing `NAMED_DATASETS` takes a second, so --help uses this copy. A test checks for omissions.
DATASET_NAMES = (
    *("prosqa", "prosqa_balanced", "prosqa_mixed", "prosqa_toy", "prosqa_official"),
    *("prontoqa", "prontoqa_balanced", "routes", "two_people", "arithmetic", "arithmetic_easy"),
    *("gsm8k", "gsm8k_aug", "multiplication", "svamp", "gsm_hard", "multiarith"),
)


def _describe_field(metadata: Mapping[str, Any]) -> str:
    """Returns a flag's help text, with its choices or with a lower bound that is not obvious."""
    bound = f"At least {metadata['low']}." if metadata["low"] > 1 else ""
    return f"{metadata['help']} {' | '.join(metadata['choices']) or bound}".strip()


SETTING_FLAGS: dict[str, Flag] = {
    field.name: (
        field.type if field.name in NULLABLE_SETTINGS else get_scalar_type(field.type),
        _describe_field(field.metadata),
    )
    for field in (*Settings.list_flag_fields(), *DataOptions.list_flag_fields())
}
SHARED_FLAGS: dict[str, Flag] = SETTING_FLAGS | {
    "method": (str, f"{' | '.join(PACKAGE_METHODS)}, or one from --method_file."),
    "method_file": (str, "A Python file that registers methods or rewards. It may be repeated."),
    "allow_changed_code": (bool, "Accept a run whose method or reward has been edited since."),
    "dataset": (str, f"A file, a directory of splits, or: {', '.join(DATASET_NAMES)}."),
    "workdir": (str, "The run directory."),
    "max_steps": (int, "Stop when the run has made this many updates in total."),
    "max_minutes": (float, "Stop after this long. The same command resumes the run."),
    "profile": (bool, "Write a JAX profiler trace of a few updates."),
    "checkpoint_every": (int, "Save after this many updates, as well as after each epoch."),
    "micro_batch_size": (int, "Examples on one device at once. By default, what fits in memory."),
    "remat": (bool, "Recompute activations, to save memory. By default, if that is needed."),
    "mesh": (str, "Such as data=2,fsdp=2,tensor=2. By default, all devices, on data or fsdp."),
    "attention": (str, "auto | fused | plain. auto checks the fused kernel, and then uses it."),
    "coordinator": (str, "ADDRESS:PORT of host 0. Slurm and TPU pods need no host flags."),
    "hosts": (int, "The number of processes."),
    "host_id": (int, "This process's index, from 0."),
    "split": (str, "train | validation | test"),
    "thoughts": (int, "The number of thoughts. By default, the checkpoint's own."),
    "samples": (int, "Vote over this many replies, from noisy thoughts or sampled text."),
    "temperature": (float, "The thoughts' noise scale or the text's temperature. By default, 0.6."),
    "figure_format": (str, "Write each figure as pdf or svg too."),
    "wandb": (str, "Report to this project of Weights & Biases."),
    "json": (bool, "Print the result as one JSON object."),
}
LIMIT_FLAGS = ("max_steps", "max_minutes", "checkpoint_every", "micro_batch_size", "remat", "mesh")
INFERENCE_FLAGS: dict[str, Flag] = {
    **{name: SHARED_FLAGS[name] for name in ("thoughts", "samples", "temperature")},
    "sampler": (
        str,
        "thoughts | text | policy | exploration. By default, policy for a stochastic method, "
        "thoughts for one with thoughts, and otherwise text.",
    ),
    "seed": (int, "Seeds the samples."),
    "soft_tokens": (int, "cot, coconut: think in mixtures of this many most likely tokens."),
}
HOST_FLAGS = ("coordinator", "hosts", "host_id")


class Command(NamedTuple):
    """A command of the command line.

    Attributes:
        description: One line for `--help`.
        function: The name of the function in `coconut_jax` that takes the flags as arguments.
        format_result: Returns the text to print for that function's result.
        required: The names of the flags that must be present.
        optional: The names of its other flags.
        own_flags: The flags that are not in `SHARED_FLAGS`, or that mean something else here.
        defaults: The defaults of the function's arguments, as a user would type them.
        has_method_options: Whether the options of all registered methods are flags too.
    """

    description: str
    function: str
    format_result: Callable[[Any], str]
    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    own_flags: Mapping[str, Flag] = {}
    defaults: Mapping[str, str] = {}
    has_method_options: bool = False

    @property
    def flags(self) -> dict[str, Flag]:
        known = SHARED_FLAGS | dict(self.own_flags)
        code_flags = ("allow_changed_code",) if "method_file" in self.optional else ()
        return {name: known[name] for name in (*self.required, *self.optional, *code_flags, "json")}
