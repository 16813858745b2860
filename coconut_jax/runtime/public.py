"""The decorator of the public Python functions."""

import contextlib
import functools
import inspect
import logging
import typing
from collections.abc import Callable, Iterator

from coconut_jax.runtime import storage
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.runtime.flags import check_type


def public_api[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Checks the types of `function`'s arguments, and converts its I/O and memory errors.

    Invalid arguments, `OSError` and `MemoryError` all reach the caller as `CoconutError`.
    """
    signature = _expand_keywords(inspect.signature(function))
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

    call_with_checks.__signature__ = signature  # type: ignore[attr-defined]  # For `help`.
    return call_with_checks


def _expand_keywords(signature: inspect.Signature) -> inspect.Signature:
    """Replaces `**options: Unpack[Options]` by the keys of `Options`, with the default None."""
    *parameters, last = signature.parameters.values()
    if typing.get_origin(last.annotation) is not typing.Unpack:
        return signature
    (options_class,) = typing.get_args(last.annotation)
    for name, annotation in typing.get_type_hints(options_class, include_extras=True).items():
        keyword = inspect.Parameter(name, last.KEYWORD_ONLY, default=None, annotation=annotation)
        parameters.append(keyword)
    return signature.replace(parameters=parameters)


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
