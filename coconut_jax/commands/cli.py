"""The command line: parses absl flags, calls a function of the package, and prints its result."""

import contextlib
import gc
import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tqdm
from absl import flags

import coconut_jax
from coconut_jax.commands.catalog import COMMANDS, HOST_FLAGS, PROCESS_FLAGS
from coconut_jax.commands.usage import format_command_help, format_overview
from coconut_jax.methods.catalog import get_all_option_types, import_method_files
from coconut_jax.runtime.declarations import Flag
from coconut_jax.runtime.environment import set_default_variables
from coconut_jax.runtime.errors import CoconutError, Interrupted, escape_control_characters, look_up
from coconut_jax.runtime.flags import get_scalar_type, is_nullable, parse_value

GARBAGE_COLLECTION_THRESHOLD = 200_000  # The net allocations between two collections.
REPEATABLE_FLAGS = ("method_file", "sweep")  # For any other flag, the last value applies.
FLAG_DEFINERS: dict[type, Callable[..., Any]] = {
    str: flags.DEFINE_string,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    bool: flags.DEFINE_boolean,
}


def console() -> None:
    """The entry point of `coconut-jax`. It changes process-wide state, and may exit at once."""
    set_default_variables()
    # Native code such as Gloo prints too. Redirect that to stderr, so stdout has only results.
    sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
    os.dup2(2, 1)
    # tqdm's own lock is a semaphore, which Python would report as leaked after os._exit.
    tqdm.tqdm.set_lock(threading.RLock())
    # After a failed read or write, Orbax's abandoned tasks would each print a long traceback.
    sys.unraisablehook = lambda _: None
    for library in ("absl", "asyncio"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    # Imports and tracing allocate millions of objects, and few of them are garbage.
    gc.set_threshold(GARBAGE_COLLECTION_THRESHOLD)
    status = main(sys.argv[1:])
    gc.freeze()  # Otherwise the interpreter scans them all again as it exits.
    if status:  # Exits without waiting for a compilation, an update or another host.
        sys.stdout.flush()
        os._exit(status)


def main(arguments: Sequence[str]) -> int:
    try:
        if text := _run_command(list(arguments)):
            print(escape_control_characters(text))
    except (CoconutError, OSError) as error:
        print(escape_control_characters(f"Error: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print("Interrupted. The same command resumes from the last checkpoint.", file=sys.stderr)
        return 128 + (interrupt.number if isinstance(interrupt, Interrupted) else signal.SIGINT)
    return 0


def _run_command(arguments: list[str]) -> str | None:
    """Returns the text to print. With several hosts, only the first one has any."""
    if not arguments or arguments[0] in ("--help", "-h", "help"):
        return format_overview(COMMANDS)
    name = arguments[0]
    command = look_up("command", name, COMMANDS)
    accepted, needs_help = command.read_flags(), bool({"--help", "-h"} & set(arguments))
    # A method's options are unknown until its file is imported, so this pass skips them.
    values, unparsed = _parse_flags(arguments, accepted, needs_help or command.has_method_options)
    if needs_help:
        import_method_files(values.get("method_file", ()))
        return format_command_help(name, command)
    from coconut_jax.runtime import hosts  # noqa: PLC0415  --help does not need JAX.

    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))  # Libraries print too.
        host_flags = {flag: values[flag] for flag in HOST_FLAGS if flag in values}
        if host_flags or "method_file" in values:  # The file may initialize JAX's backend.
            hosts.join(**host_flags)
        import_method_files(values.get("method_file", ()))
        if unparsed:
            values, _ = _parse_flags(arguments, accepted | _list_option_flags(values))
        if missing := [f"--{x}" for x in accepted if accepted[x].is_required and x not in values]:
            raise CoconutError(f"{name} needs {' and '.join(missing)}. See {name} --help.")
        if "attention" in values:
            coconut_jax.set_attention(values["attention"])
        if values.get("allow_changed_code"):
            stack.enter_context(coconut_jax.allow_changed_code())
        keywords = {flag: value for flag, value in values.items() if flag not in PROCESS_FLAGS}
        result = getattr(coconut_jax, command.function)(**keywords)
    format_result = json.dumps if values.get("json") else command.format_result
    return format_result(result) if hosts.is_leader() else None


def _list_option_flags(values: Mapping[str, Any]) -> dict[str, Flag]:
    """Returns a flag for each option of any method, with the types of the methods in `values`."""
    methods = values.get("methods", values.get("method", "coconut")).replace(" ", "").split(",")
    return {
        name: Flag(annotation, name) for name, annotation in get_all_option_types(methods).items()
    }


def _parse_flags(
    arguments: list[str], accepted: Mapping[str, Flag], known_only: bool = False
) -> tuple[dict[str, Any], list[str]]:
    """Returns the values of the flags in `arguments` and, with `known_only`, the other arguments.

    Each call has its own `FlagValues`, and does not use absl's global one.
    """
    flag_values = flags.FlagValues()
    for name, flag in accepted.items():
        flag_type = str if is_nullable(flag.annotation) else get_scalar_type(flag.annotation)
        define = flags.DEFINE_multi_string if name in REPEATABLE_FLAGS else FLAG_DEFINERS[flag_type]
        define(name, None, flag.description, flag_values=flag_values)
    try:
        _, *unparsed = flag_values(arguments, known_only=known_only)
    except (flags.Error, UnicodeDecodeError) as error:
        raise CoconutError(f"{str(error).rstrip('.')}\nSee {arguments[0]} --help.") from error
    if unparsed and not known_only:
        raise CoconutError(f"Unexpected {unparsed[0]!r}. Write --flag=value, and quote any spaces.")
    values = {name: x for name, x in flag_values.flag_values_dict().items() if x is not None}
    for name, text in values.items():
        if is_nullable(annotation := accepted[name].annotation):
            values[name] = parse_value(name, text, annotation)
    if "sweep" in values:
        values["sweep"] = ";".join(values["sweep"])
    return values, unparsed
