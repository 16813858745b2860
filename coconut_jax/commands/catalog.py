"""The commands by name. Each calls a public function, whose arguments are its flags."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from coconut_jax.commands import output
from coconut_jax.data.options import DataOptions
from coconut_jax.methods.options import FUNCTIONS_WITH_OPTIONS
from coconut_jax.methods.settings import NULLABLE_SETTINGS, Settings
from coconut_jax.runtime.declarations import PACKAGE_DIRECTORY, Flag, read_flags, read_public_flags

# No text can be a value of these arguments.
PYTHON_ONLY_ARGUMENTS = ("callback", "exclude")


def _select_flags(function: str, *names: str) -> dict[str, Flag]:
    return {name: read_public_flags(function)[name] for name in names}


SETTING_FLAGS = {
    name: flag._replace(annotation=Settings.get_types()[name])
    if name in NULLABLE_SETTINGS
    else flag
    for name, flag in _select_flags("Settings", *Settings.get_names()).items()
}
DATA_FLAGS = read_flags(PACKAGE_DIRECTORY / "data" / "options.py", DataOptions.__name__)

# `cli.py` applies these to the process, and does not pass them to the function.
HOST_FLAGS = read_public_flags("join")
ATTENTION_FLAGS = {
    "attention": read_public_flags("set_attention")["mode"]._replace(is_required=False)
}
CODE_FLAGS = {
    "method_file": Flag(
        str, "A Python file that registers methods, rewards, advantages or objectives. Repeatable."
    ),
    "allow_changed_code": Flag(bool, "Accept a run whose registered code has been edited since."),
}
JSON_FLAGS = {"json": Flag(bool, "Print the result as one JSON object.")}
PROCESS_FLAGS = HOST_FLAGS | ATTENTION_FLAGS | CODE_FLAGS | JSON_FLAGS

TRAINING_FLAGS = SETTING_FLAGS | DATA_FLAGS | CODE_FLAGS | ATTENTION_FLAGS
TABLE_FLAGS = (
    _select_flags("train", "max_steps", "max_minutes", "checkpoint_every", "micro_batch_size")
    | _select_flags("train", "remat", "mesh", "wandb")
    | _select_flags("prompt", "samples")
    | {name: flag for name, flag in TRAINING_FLAGS.items() if name not in ("method", "seed")}
)


class Command(NamedTuple):
    """A command of the command line.

    Attributes:
        function: The name of the function in `coconut_jax` that it calls.
        format_result: Returns the text to print for that function's result.
        description: One line for `--help`.
        other_flags: The flags that are not named arguments of the function.
    """

    function: str
    format_result: Callable[[Any], str]
    description: str
    other_flags: Mapping[str, Flag] = {}

    def read_flags(self) -> dict[str, Flag]:
        """Returns all flags but the methods' options. An argument replaces a flag of its name."""
        arguments = read_public_flags(self.function)
        flags = {**arguments, **self.other_flags, **JSON_FLAGS} | arguments
        return {name: flag for name, flag in flags.items() if name not in PYTHON_ONLY_ARGUMENTS}

    @property
    def has_method_options(self) -> bool:
        return self.function in FUNCTIONS_WITH_OPTIONS


COMMANDS = {
    "train": Command(
        "train",
        output.format_training,
        "Train a run, or resume it. Settings that are not given come from the preset.",
        TRAINING_FLAGS | HOST_FLAGS,
    ),
    "eval": Command(
        "evaluate",
        output.format_evaluation,
        "Score a run, by default on its own test split.",
        DATA_FLAGS | CODE_FLAGS | ATTENTION_FLAGS | HOST_FLAGS,
    ),
    "generate": Command(
        "generate",
        output.format_generation,
        "Answer one question, and show the thoughts.",
        CODE_FLAGS | ATTENTION_FLAGS,
    ),
    "inspect": Command(
        "inspect",
        output.format_inspection,
        "Show the tokens, loss and gradient norm of a data set's first batch.",
        TRAINING_FLAGS,
    ),
    "data": Command(
        "describe_data",
        output.format_description,
        "Show a split's statistics and samples, or write it to a file.",
        DATA_FLAGS,
    ),
    "table": Command(
        "table",
        output.format_comparison,
        "Train methods x data sets x seeds, skipping finished runs, and compare them.",
        TABLE_FLAGS,
    ),
    "analyze": Command(
        "analyze",
        output.format_analysis,
        "Report on what a run's thoughts do, with controls.",
        DATA_FLAGS | CODE_FLAGS | ATTENTION_FLAGS,
    ),
    "prompt": Command(
        "prompt",
        output.format_prompting,
        "Score a pretrained model under a prompting method, with no training.",
        DATA_FLAGS | ATTENTION_FLAGS,
    ),
    "import": Command(
        "import_run",
        output.format_import,
        "Make a run directory from a checkpoint of the authors' code.",
    ),
    "export": Command(
        "export",
        output.format_export,
        "Write a run as a directory that transformers loads.",
        CODE_FLAGS,
    ),
    "share": Command(
        "share", output.format_share, "Copy a run without its examples and predictions.", CODE_FLAGS
    ),
    "estimate": Command(
        "estimate",
        output.format_estimate,
        "Estimate a run's memory and time, by compiling for a GPU that need not be present.",
        TRAINING_FLAGS,
    ),
    "bench": Command(
        "benchmark",
        output.format_benchmark,
        "Time training and decoding against PyTorch and the device's ceiling.",
        ATTENTION_FLAGS,
    ),
}
