"""Runs the PyTorch baseline in its own process, where it has its own CUDA libraries and threads."""

import concurrent.futures
import contextlib
import multiprocessing
from collections.abc import Callable, Iterator
from typing import Any

from coconut_jax.runtime import extras
from coconut_jax.tools.bench.timer import summarize_durations

CallBaseline = Callable[..., Any]  # Takes a method name of `baseline.Worker`, and its arguments.


@contextlib.contextmanager
def start_baseline_process() -> Iterator[CallBaseline]:
    spawn = multiprocessing.get_context("spawn")
    with extras.add_to_path("bench"), concurrent.futures.ProcessPoolExecutor(1, spawn) as pool:
        yield lambda name, *arguments: pool.submit(_call_worker, name, *arguments).result()


def _call_worker(name: str, *arguments: Any) -> Any:
    from coconut_jax.tools.bench import baseline  # noqa: PLC0415  PyTorch is optional.

    return getattr(baseline.WORKER, name)(*arguments)


class BaselineTimer:
    """Times one workload of the baseline a call at a time, so that JAX's calls can lie between.

    Args:
        warmup, repeats: The numbers of untimed and of timed calls.
        setup: The method of `baseline.Worker` that prepares the workload from `arguments`.
    """

    def __init__(
        self, call_baseline: CallBaseline, warmup: int, repeats: int, setup: str, arguments: tuple
    ) -> None:
        self._call_baseline, self._setup, self._arguments = call_baseline, setup, arguments
        self._warmup, self._call_count = warmup, warmup + repeats
        self._durations_ms: list[float] = []
        self._details: dict[str, Any] = {}

    def run_call(self, index: int) -> None:
        """Runs call number `index`, unless it has already run."""
        if index < len(self._durations_ms):
            return
        if index == 0:
            self._details = self._call_baseline(self._setup, *self._arguments)
        self._durations_ms.append(self._call_baseline("time_call", index))
        if index == self._call_count - 1:
            self._details |= self._call_baseline("release_workload")

    def finish(self) -> dict[str, Any]:
        """Runs any remaining calls, and returns the timing."""
        for index in range(self._call_count):
            self.run_call(index)
        return summarize_durations(self._durations_ms[self._warmup :]) | self._details
