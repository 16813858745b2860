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
    | _select_flags("train", "keep_stage_weights", "remat", "mesh", "wandb")
    | _select_flags("prompt", "samples")
    | {name: flag for name, flag in TRAINING_FLAGS.items() if name not in ("method", "seed")}
)


class Command(NamedTuple):
    """A command of the command line.

    Attributes:
        function: The name of the function in `coconut_jax` that it calls.
        format_result: Returns the text to print for that function's result.
        other_flags: The flags that are not named arguments of the function.
    """

    function: str
    format_result: Callable[[Any], str]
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
    "train": Command("train", output.format_training, TRAINING_FLAGS | HOST_FLAGS),
    "eval": Command(
        "evaluate", output.format_evaluation, DATA_FLAGS | CODE_FLAGS | ATTENTION_FLAGS | HOST_FLAGS
    ),
    "generate": Command("generate", output.format_generation, CODE_FLAGS | ATTENTION_FLAGS),
    "inspect": Command("inspect", output.format_inspection, TRAINING_FLAGS),
    "data": Command("describe_data", output.format_description, DATA_FLAGS),
    "table": Command("table", output.format_comparison, TABLE_FLAGS),
    "analyze": Command(
        "analyze", output.format_analysis, DATA_FLAGS | CODE_FLAGS | ATTENTION_FLAGS
    ),
    "prompt": Command("prompt", output.format_prompting, DATA_FLAGS | ATTENTION_FLAGS),
    "import": Command("import_run", output.format_import),
    "export": Command("export", output.format_export, CODE_FLAGS),
    "share": Command("share", output.format_share, CODE_FLAGS),
    "estimate": Command("estimate", output.format_estimate, TRAINING_FLAGS),
    "bench": Command("benchmark", output.format_benchmark, ATTENTION_FLAGS),
}
