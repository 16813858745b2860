"""The timer that both the JAX implementation and the PyTorch baseline are measured with."""

import statistics
import time
from collections.abc import Callable, Sequence

BeforeCall = Callable[[int], object] | None  # Receives the index of the call that follows.


def time_calls[T](
    function: Callable[[T], object],
    inputs: Sequence[T],
    warmup: int,
    before_call: BeforeCall = None,
) -> dict[str, float]:
    """Calls `function` on each of `inputs`, and returns the median, minimum and maximum time in ms.

    The first `warmup` calls are excluded. `function` must block until its result is ready.
    `before_call` is not timed, so it can run the other implementation on the same input.
    """
    durations_ms = []
    for index, item in enumerate(inputs):
        if before_call:
            before_call(index)
        durations_ms.append(time_call(function, item))
    return summarize_durations(durations_ms[warmup:])


def time_call[T](function: Callable[[T], object], item: T) -> float:
    """Returns the duration of `function(item)` in ms."""
    start_time = time.perf_counter()
    function(item)
    return 1000 * (time.perf_counter() - start_time)


def summarize_durations(durations_ms: Sequence[float]) -> dict[str, float]:
    return {
        "ms": statistics.median(durations_ms),
        "min_ms": min(durations_ms),
        "max_ms": max(durations_ms),
    }
