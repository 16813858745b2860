"""Environment variables: the cache location, and the command line's defaults for libraries."""

import os
from pathlib import Path

import psutil

# The fraction of a GPU's memory that JAX may allocate. JAX's own default is 0.75.
GPU_MEMORY_FRACTION = 0.9
EXTRA_OPTIONS_FLAG = "--xla_backend_extra_options"


def set_default_variables() -> None:
    """Sets each variable that the user has not set. Call it before JAX is imported.

    They affect the whole process, so only the command line calls it, and never the Python API.
    """
    # JAX fails to start if both variables are set. Every version reads the older, longer name.
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(GPU_MEMORY_FRACTION))
    # Orbax saves from GPUs through pinned host memory, which XLA limits to 64 GiB by default.
    # The training state of an 8B model is 90 GiB. Raising the limit allocates no memory.
    host_gib = psutil.virtual_memory().total // 2**30
    os.environ.setdefault("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", str(max(host_gib, 64)))
    # Without LLVM's loop unrolling, CPU programs compile a quarter faster and run as fast.
    # `jax.jit` cannot pass this option. XLA_FLAGS may also name a file of flags.
    xla_flags = os.environ.get("XLA_FLAGS", "").strip()
    if xla_flags[:1] in ("", "-") and EXTRA_OPTIONS_FLAG not in xla_flags:
        no_unrolling = f"{EXTRA_OPTIONS_FLAG}=xla_cpu_disable_loop_unrolling"
        os.environ["XLA_FLAGS"] = f"{xla_flags} {no_unrolling}".strip()


def get_cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
