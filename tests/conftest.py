import gc
import os
import sys

os.environ["JAX_PLATFORMS"] = "cpu"  # The tolerances assume float32 on a CPU.
# Compilation dominates the test time, and these flags make it five times as fast.
XLA_FLAGS = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
os.environ.setdefault("XLA_FLAGS", " ".join(XLA_FLAGS))

from coconut_jax.runtime.environment import set_default_variables

set_default_variables()  # So that a run in this process equals one on the command line.

# `make` installs PyTorch in a separate directory. transformers checks for it only on import.
sys.path.append(f"{sys.prefix}/extras/bench")

import hypothesis
import jax
import pytest
from helpers import (
    EXAMPLES,
    create_small_backbone,
    read_code_blocks,
    save_checkpoint,
    train_quickly,
)

from coconut_jax.commands.cli import GARBAGE_COLLECTION_THRESHOLD
from coconut_jax.data.readers.files import write_examples
from coconut_jax.methods.catalog import PACKAGE_METHODS, REGISTERED_METHODS
from coconut_jax.run.logging import curves
from coconut_jax.runtime import data_cache, devices, jax_internals
from coconut_jax.training.epochs import EpochLoader

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40)
hypothesis.settings.load_profile("seeded")


# The slowest files run first, so that the pytest-xdist workers finish at about the same time.
LONGEST_FIRST = [
    "test_compile",
    "test_recovery",
    "test_parity",
    "test_notebooks",
    "test_end_to_end",
]
LONGEST_FIRST += [
    "test_learning",
    "test_hosts",
    "test_user_code",
    "test_train",
    "test_report",
    "test_gradient",
]


def pytest_collection_modifyitems(items):
    rank = {name: index for index, name in enumerate(LONGEST_FIRST)}
    items.sort(key=lambda item: rank.get(item.path.stem, len(rank)))
    gc.set_threshold(GARBAGE_COLLECTION_THRESHOLD)
    gc.freeze()  # Otherwise garbage collections during tracing rescan all imported modules.


@pytest.fixture(scope="session", autouse=True)
def scratch_space(tmp_path_factory):
    os.environ["TFDS_DATA_DIR"] = str(tmp_path_factory.mktemp("tfds"))
    cache_home = tmp_path_factory.mktemp("cache")
    data_cache.get_cache_home = lambda: cache_home


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(pytestconfig, tmp_path_factory):
    """Shares compiled programs among workers, subprocesses and runs. `--cache-clear` deletes it."""
    cache = getattr(pytestconfig, "cache", None)
    directory = os.environ.get("JAX_COMPILATION_CACHE_DIR") or str(
        cache.mkdir("compiled") if cache else tmp_path_factory.mktemp("compiled")
    )
    for name, value in {
        "jax_compilation_cache_dir": directory,
        "jax_compilation_cache_max_size": 2**29,  # A limit enables file locking.
        "jax_persistent_cache_min_compile_time_secs": 0.2,
    }.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


@pytest.fixture(autouse=True)
def skip_curve_rendering(monkeypatch):
    """Builds a run's curves without drawing them, which takes a third of a compiled run's time.

    Subprocesses, and fixtures of a wider scope such as `finished`, still draw theirs.
    """

    class UndrawnFigure(curves.Figure):
        def savefig(self, file, **options):
            file.write(b"not drawn")

    monkeypatch.setattr(curves, "Figure", UndrawnFigure)


@pytest.fixture
def epoch_independent_shapes(monkeypatch):
    """Pads batches to their full capacity, so that runs of any length share compiled programs."""
    compute_shape = EpochLoader.compute_shape

    def compute_padded_shape(loader, stage, partition, size=None):
        shape, rows = compute_shape(loader, stage, partition, size), partition.rows
        joined = shape.joined and (shape.joined[0], rows * shape.joined[0])
        return shape._replace(packed=rows * shape.question, scored=rows * shape.text, joined=joined)

    monkeypatch.setattr(EpochLoader, "compute_shape", compute_padded_shape)


@pytest.fixture
def mesh():
    with jax.set_mesh(devices.make_mesh()):
        yield


@pytest.fixture
def mocked_cudnn(monkeypatch):
    """Replaces the cuDNN call inside JAX's binding by XLA's attention."""
    binding = jax_internals.import_cudnn_binding()

    def attend_with_xla(query, key, value, bias, query_lengths, key_lengths, *arguments):
        scale, _, rate, (has_bias, _), mask_type, layout = arguments[5:11]
        assert (rate, layout) == (0, binding.AttentionLayout.BNTH.value)
        assert binding.has_padding(mask_type)
        return jax.nn.dot_product_attention(
            *(x.swapaxes(1, 2) for x in (query, key, value)),
            bias if has_bias else None,
            scale=scale,
            is_causal=mask_type == binding.MaskType.PADDING_CAUSAL,
            query_seq_lengths=query_lengths,
            key_value_seq_lengths=key_lengths,
        ).swapaxes(1, 2)

    def convert_mask(bias, mask, dtype):
        return None if mask is None else jax.numpy.where(mask, 0, -1e9)

    monkeypatch.setattr(binding, "_dot_product_attention", attend_with_xla)
    monkeypatch.setattr(binding, "check_cudnn_version", lambda: 91200)
    # These two reject float32.
    monkeypatch.setattr(binding, "check_layout", lambda *_: None)
    monkeypatch.setattr(binding, "combine_bias_and_mask", convert_mask)


@pytest.fixture(scope="session")
def backbone():
    return create_small_backbone()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A Hugging Face model directory for end-to-end tests. One layer halves the compile time."""
    return save_checkpoint(tmp_path_factory.mktemp("model"), create_small_backbone(layers=1))


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    for split, examples in EXAMPLES.items():
        write_examples(directory / f"toy_{split}.json", examples)
    return directory


@pytest.fixture(scope="session")
def finished(tmp_path_factory, dataset, checkpoint):
    """The results of a finished run with 3 updates per epoch, and 1, 1 and 3 epochs per stage."""
    return train_quickly(dataset, checkpoint, tmp_path_factory.mktemp("finished"))


@pytest.fixture
def restore_registry():
    """Removes the methods that a test registers."""
    yield
    for name in REGISTERED_METHODS.keys() - set(PACKAGE_METHODS):
        del REGISTERED_METHODS[name]


@pytest.fixture(scope="session")
def gaussian_module():
    """The method of docs/your-method.md, executed once so that its programs compile once."""
    module = {}
    exec(read_code_blocks("docs/your-method.md")[0], module)
    return module | {"method": REGISTERED_METHODS.pop("gaussian")}


@pytest.fixture
def gaussian(gaussian_module, restore_registry):
    REGISTERED_METHODS["gaussian"] = gaussian_module["method"]
