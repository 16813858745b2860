"""Configures JAX's persistent compilation cache."""

import contextlib
from collections.abc import Iterator

import jax
from jax.experimental.compilation_cache import compilation_cache

from coconut_jax.runtime.environment import get_cache_home

MAX_CACHE_BYTES = 2 * 2**30
MIN_COMPILE_SECONDS = 0.1  # With JAX's default of 1, each command compiles several small programs.


def set_default_directory() -> None:
    """Sets the cache's directory and limits, unless the user has configured a directory."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(get_cache_home() / "coconut-jax"))
        jax.config.update("jax_compilation_cache_max_size", MAX_CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", MIN_COMPILE_SECONDS)


@contextlib.contextmanager
def disable() -> Iterator[None]:
    """Disables both reads and writes of the compilation cache inside the `with` block."""
    was_enabled = jax.config.values["jax_enable_compilation_cache"]
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()  # JAX memoizes whether the cache is enabled.
    try:
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", was_enabled)
        compilation_cache.reset_cache()
