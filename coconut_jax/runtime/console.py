"""Log messages and progress bars on standard error. Only the leader host prints them."""

import contextlib
import contextvars
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import tqdm

from coconut_jax.runtime import hosts
from coconut_jax.runtime.errors import escape_control_characters

QUIET_COMPILE_SECONDS = 2.0  # A compilation shorter than this is not reported.

_progress_bars: weakref.WeakSet[tqdm.tqdm] = weakref.WeakSet()
_recorded_messages = contextvars.ContextVar[list[str] | None]("recorded_messages", default=None)


def log_message(message: str) -> None:
    """Prints `message` to standard error, above any progress bar."""
    if (recorded := _recorded_messages.get()) is not None:
        recorded.append(message)
    if hosts.is_leader():
        tqdm.tqdm.write(escape_control_characters(message), file=sys.stderr)


@contextlib.contextmanager
def record_messages() -> Iterator[list[str]]:
    """Yields a list that also receives each message that the `with` block logs."""
    token = _recorded_messages.set(messages := list[str]())
    try:
        yield messages
    finally:
        _recorded_messages.reset(token)


class _LineWriter:
    """A file object that prints each redraw of a bar as a line, without a carriage return."""

    def write(self, text: str) -> None:
        if line := text.strip():
            print(line, file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


def create_progress_bar(
    description: str, total: int, unit: str, initial: int = 0, delay: int = 0
) -> tqdm.tqdm:
    """Returns a bar whose rate and remaining time exclude every `report_compilation` block.

    The bar counts from `initial` to `total`. On a terminal, it appears after `delay` seconds.
    """
    delay = delay if sys.stderr.isatty() else 30
    bar = _create_bar(desc=description, total=total, initial=initial, unit=unit, delay=delay)
    _progress_bars.add(bar)
    return bar


@contextlib.contextmanager
def report_compilation(subject: str) -> Iterator[None]:
    """Shows `subject` and the elapsed time while the block compiles it."""
    start_time, finished = time.monotonic(), threading.Event()

    def show_elapsed_time() -> None:
        if finished.wait(QUIET_COMPILE_SECONDS):
            return
        with _create_bar(desc=f"Compiling {subject}", bar_format="{desc}", miniters=0) as bar:
            while not finished.wait(1):
                seconds = time.monotonic() - start_time
                bar.set_description_str(f"Compiling {subject}: {seconds:.0f} s", refresh=False)
                bar.update(0)

    reporter = threading.Thread(target=show_elapsed_time, daemon=True)
    reporter.start()
    try:
        yield
    finally:
        finished.set()
        reporter.join()
    seconds = time.monotonic() - start_time
    for bar in _progress_bars:
        if not bar.disable:  # A closed bar is disabled too.
            bar.start_t += seconds
            bar.last_print_t += seconds
    if seconds > QUIET_COMPILE_SECONDS:
        log_message(f"Compiled {subject} in {seconds:.0f} s.")


def _create_bar(**options: Any) -> tqdm.tqdm:
    """Returns a tqdm bar. If standard error is not a terminal, it prints a line every 30 s."""
    terminal_options = {"mininterval": 0.2, "dynamic_ncols": True}
    log_file_options = {"mininterval": 30, "ncols": 0, "file": _LineWriter(), "position": 0}
    return tqdm.tqdm(
        maxinterval=60,
        disable=not hosts.is_leader(),
        leave=False,
        **options,
        **(terminal_options if sys.stderr.isatty() else log_file_options),
    )
