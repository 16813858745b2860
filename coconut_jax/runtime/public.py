"""The decorator of the public Python functions."""

import contextlib
import functools
import inspect
import logging
from collections.abc import Callable, Iterator

from coconut_jax.runtime import storage
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.runtime.flags import check_type


def public_api[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Checks the types of `function`'s arguments, and converts its I/O and memory errors.

    Invalid arguments, `OSError` and `MemoryError` all reach the caller as `CoconutError`.
    """
    signature = inspect.signature(function)
    annotations = {name: parameter.annotation for name, parameter in signature.parameters.items()}

    @functools.wraps(function)
    def call_with_checks(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            bound = signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise CoconutError(f"{function.__name__}: {error}.") from error
        for name, value in bound.arguments.items():
            if annotations[name] is not inspect.Parameter.empty:
                bound.arguments[name] = check_type(name, value, annotations[name])
        try:
            with storage.translate_network_errors(), _suppress_pytorch_warning():
                return function(*bound.args, **bound.kwargs)
        except OSError as error:
            raise CoconutError(str(error)) from error
        except MemoryError as error:
            raise CoconutError("The host is out of memory. Free some, or use less data.") from error

    return call_with_checks


@contextlib.contextmanager
def _suppress_pytorch_warning() -> Iterator[None]:
    """On import, transformers warns if PyTorch is absent. We use none of its models."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("PyTorch was not found")

    logger = logging.getLogger("transformers")
    logger.addFilter(is_relevant)
    try:
        yield
    finally:
        logger.removeFilter(is_relevant)
