"""The text of `--help`."""

from collections.abc import Iterable, Mapping

from coconut_jax.commands.catalog import SETTING_FLAGS, Command
from coconut_jax.methods.catalog import describe_options, list_method_names
from coconut_jax.runtime.declarations import Flag, format_value, read_public_description
from coconut_jax.tools.bench.parts import PARTS
from coconut_jax.tools.estimation.gpus import GPU_SPECS
from coconut_jax.training.presets import PRESETS

# Importing `NAMED_DATASETS` takes a second, so --help uses this copy. A test checks for omissions.
DATASET_NAMES = (
    *("prosqa", "prosqa_balanced", "prosqa_mixed", "prosqa_toy", "prosqa_official"),
    *("prontoqa", "prontoqa_balanced", "chains", "routes", "two_people"),
    *("arithmetic", "arithmetic_easy"),
    *("gsm8k", "gsm8k_aug", "multiplication", "svamp", "gsm_hard", "multiarith"),
)
FLAGFILE_FLAG = Flag(str, "Read more flags from this file, one to a line.")


def format_overview(commands: Mapping[str, Command]) -> str:
    descriptions = {name: read_public_description(commands[name].function) for name in commands}
    lines = [f"  {name:9} {text.splitlines()[0]}" for name, text in descriptions.items()]
    usage = "Usage: coconut-jax COMMAND --flag=value ...\n"
    return "\n".join([usage, *lines, "\ncoconut-jax COMMAND --help lists a command's flags."])


def format_command_help(name: str, command: Command) -> str:
    flags = command.read_flags() | {"flagfile": FLAGFILE_FLAG}
    usage = " ".join(f"--{flag}=..." for flag in flags if flags[flag].is_required)
    description = read_public_description(command.function)
    lines = [f"Usage: coconut-jax {name} {usage or '--flag=value ...'}\n", description, ""]
    choices = {"dataset": DATASET_NAMES, "device": GPU_SPECS, "parts": PARTS}
    for flag_name, flag in flags.items():
        if flag is SETTING_FLAGS.get(flag_name):
            lines.append(_format_setting(flag_name, flag))
        else:
            lines.append(_format_flag(flag_name, flag, choices.get(flag_name, ())))
    if command.has_method_options:
        lines.append("\nThe recipes gsm8k and multiplication change some of paper's defaults.")
        for method in list_method_names():
            if options := describe_options(method):
                lines.append(f"\nOptions of {method}:")
                lines += [_format_flag(option, flag) for option, flag in options.items()]
    return "\n".join(lines)


def _format_flag(name: str, flag: Flag, choices: Iterable[str] = ()) -> str:
    default = flag.default and f"(default: {flag.default})"
    parts = flag.description, f"Built in: {', '.join(choices)}." if choices else "", default
    return f"  --{name:18} {' '.join(filter(None, parts))}"


def _format_setting(name: str, flag: Flag) -> str:
    """Shows the value under each preset, unless the help text itself states the default."""
    values = {key: format_value(getattr(preset, name)) for key, preset in PRESETS.items()}
    by_preset = ", ".join(f"{value} under {preset}" for preset, value in values.items())
    default = by_preset if len(set(values.values())) > 1 else values["paper"]
    flag = flag._replace(default="" if "By default" in flag.description else default)
    return _format_flag(name, flag, list_method_names() if name == "method" else ())
