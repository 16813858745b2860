import dataclasses
import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import psutil
import pytest
from helpers import ROOT
from jax._src import hardware_utils
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

from coconut_jax import CoconutError
from coconut_jax.model import factory
from coconut_jax.model.architecture import Architecture
from coconut_jax.model.ops import kernels
from coconut_jax.runtime import devices, hardware, hosts
from coconut_jax.runtime.environment import set_default_variables
from coconut_jax.runtime.machine import DEFAULT_MEMORY_BYTES, Machine
from coconut_jax.tokens.batching import Partition

GPT2_SMALL = Architecture(50260, 1024, 768, 12, 12, 3072)


def mock_local_device(monkeypatch, platform, kind="", capability="", statistics=None):
    """Makes `jax.local_devices` return a fake device. The mesh still uses the real CPU device."""
    device = SimpleNamespace(
        platform=platform,
        device_kind=kind,
        compute_capability=capability,
        client=SimpleNamespace(platform_version="PJRT C API\ncuda 13000"),
        memory_stats=lambda: statistics,
    )
    monkeypatch.setattr(jax, "local_devices", lambda: [device])


@pytest.mark.parametrize(
    ("script", "extra"),
    [
        ("echo '580.65.06, 9.0'", "cuda13"),
        ("echo '550.54.15, 8.0'", "cuda12"),
        ("echo '580.65.06, 7.0'", "cuda12-volta"),
        ("echo 'No devices were found'; exit 6", "cpu"),
    ],
)
def test_the_jax_extra_depends_on_the_driver_version_and_compute_capability(
    tmp_path, monkeypatch, script, extra
):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert hardware.detect_jax_extra(tmp_path) == extra


@pytest.mark.parametrize(
    ("device_id", "extra"),
    [*((device_id, "tpu") for device_id in hardware_utils._TPU_PCI_DEVICE_IDS), ("0x0042", "cpu")],
)
def test_a_tpu_is_distinguished_from_other_google_pci_devices(
    tmp_path, monkeypatch, device_id, extra
):
    device = tmp_path / "sys/bus/pci/devices/0"
    device.mkdir(parents=True)
    (device / "vendor").write_text("0x1ae0\n")
    (device / "device").write_text(f"{device_id}\n")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert hardware.detect_jax_extra(tmp_path) == extra


def test_an_unusable_accelerator_is_an_error_unless_jax_platforms_is_cpu(monkeypatch):
    monkeypatch.setattr(hardware, "detect_jax_extra", lambda: "cuda13")
    assert Machine.from_attached_devices().platform == "cpu"
    monkeypatch.delenv("JAX_PLATFORMS")
    with pytest.raises(CoconutError, match=r"(?s)NVIDIA GPU, but JAX sees only.*extra \[cuda13\]"):
        Machine.from_attached_devices()


@pytest.mark.parametrize(
    ("device", "dtype", "kernel"),
    [
        (("cpu",), "float32", None),
        (("gpu", "Tesla T4", "7.5"), "float32", None),
        (("gpu", "NVIDIA H100", "9.0"), "bfloat16", kernels.attend_with_cudnn),
        (("tpu", "TPU v3"), "bfloat16", None),
        (("tpu", "TPU v5 lite"), "bfloat16", kernels.attend_with_splash),
        (("tpu", "TPU7x"), "bfloat16", kernels.attend_with_splash),
    ],
)
def test_dtype_and_attention_kernel_depend_on_the_device(monkeypatch, device, dtype, kernel):
    mock_local_device(monkeypatch, *device)
    monkeypatch.setattr(factory, "_passes_check", lambda *_: True)
    assert factory.choose_dtype() == dtype
    actual_kernel = factory.make_model(GPT2_SMALL, dtype).backend.fused_attention
    assert actual_kernel is kernel
    assert factory.make_model(GPT2_SMALL, "float32").backend.fused_attention is None


@pytest.mark.parametrize(
    ("max_rows", "expected"), [(500, (1, 1, 128)), (5, (26, 1, 5)), (60, (3, 1, 43))]
)
def test_a_batch_is_split_into_equal_micro_batches_of_at_most_max_rows(mesh, max_rows, expected):
    assert Partition.from_max_rows(128, max_rows) == expected


@pytest.mark.parametrize(
    ("statistics", "expected"), [({"bytes_limit": 2**35}, 2**35), (None, DEFAULT_MEMORY_BYTES)]
)
def test_the_memory_budget_uses_the_allocator_limit_or_a_default(monkeypatch, statistics, expected):
    mock_local_device(monkeypatch, "gpu", capability="9.0", statistics=statistics)
    assert devices.get_memory_budget() == pytest.approx(0.9 * expected, rel=1e-3)


@pytest.mark.parametrize(
    ("platform", "is_multi_host", "is_cache_enabled"),
    [("gpu", True, False), ("gpu", False, True), ("tpu", True, True)],
)
def test_only_a_multi_host_gpu_run_disables_the_compilation_cache(
    monkeypatch, platform, is_multi_host, is_cache_enabled
):
    mock_local_device(monkeypatch, platform, capability="9.0")
    monkeypatch.setattr(hosts, "is_multi_host", lambda: is_multi_host)
    with devices.use_mesh():
        assert jax.config.jax_enable_compilation_cache == is_cache_enabled
    assert jax.config.jax_enable_compilation_cache


@pytest.fixture
def set_attention():
    factory._passes_check.cache_clear()
    yield factory.set_attention
    factory.set_attention("auto")


def test_a_failing_kernel_is_reported_and_falls_back_to_plain_attention(set_attention, capsys):
    """The check runs the described GPU's cuDNN kernel on the CPU, where it raises an error."""
    with devices.use_mesh(described=Machine(jax.devices(), "gpu", "NVIDIA H100", 9.0, 2**35)):
        assert factory.make_model(GPT2_SMALL, "bfloat16").backend.fused_attention is None
        assert "Fused attention failed its check" in capsys.readouterr().err
        set_attention("fused")
        assert (
            factory.make_model(GPT2_SMALL, "bfloat16").backend.fused_attention
            is kernels.attend_with_cudnn
        )
        with pytest.raises(CoconutError, match="no fused attention for float32"):
            factory.make_model(GPT2_SMALL, "float32")


def test_plain_attention_can_be_chosen(monkeypatch, set_attention):
    mock_local_device(monkeypatch, "gpu", capability="9.0")
    monkeypatch.setattr(factory.kernel_check, "find_kernel_error", lambda *_: None)
    assert (
        factory.make_model(GPT2_SMALL, "bfloat16").backend.fused_attention
        is kernels.attend_with_cudnn
    )
    set_attention("plain")
    assert factory.make_model(GPT2_SMALL, "bfloat16").backend.fused_attention is None


@dataclasses.dataclass(frozen=True)
class TpuChip:
    """One of the 2 x 2 chips of a slice, with the attributes that JAX's mesh functions read."""

    id: int
    platform = "tpu"
    device_kind = "TPU v5 lite"
    core_on_chip = 0

    @property
    def slice_index(self):
        return self.id // 4

    @property
    def coords(self):
        return self.id % 2, self.id // 2 % 2, 0


@pytest.mark.parametrize(
    ("sizes", "slice_axes"), [((16, 1, 1), {0}), ((1, 8, 2), {1}), ((2, 2, 4), {0, 1})]
)
def test_tpu_slices_are_arranged_along_the_data_and_fsdp_axes(monkeypatch, sizes, slice_axes):
    chips = [TpuChip(index) for index in range(16)]
    monkeypatch.setattr(devices, "get_machine", lambda: Machine(chips, "tpu", "TPU v5 lite", 5, 0))
    grid = devices._arrange_devices(dict(zip(devices.AXES, sizes, strict=True)), chips)
    assert (grid.shape, set(grid.flat)) == (sizes, set(chips))
    slice_indices = np.vectorize(lambda chip: chip.slice_index)(grid)
    assert {axis for axis in range(3) if np.diff(slice_indices, axis=axis).any()} == slice_axes
    with pytest.raises(CoconutError, match="4 slices"):
        devices._arrange_devices({"data": 2, "fsdp": 1, "tensor": 8}, chips)


def test_default_environment_variables_do_not_override_user_values(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=2**40))
    set_default_variables()
    assert generate_pjrt_gpu_plugin_options()["memory_fraction"] == 0.9
    assert os.environ["XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"] == "1024"
    monkeypatch.setattr(os, "environ", {"XLA_CLIENT_MEM_FRACTION": "0.5"})
    set_default_variables()
    assert generate_pjrt_gpu_plugin_options()["memory_fraction"] == 0.5


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "--xla_backend_extra_options=xla_cpu_disable_loop_unrolling"),
        ("--a=1", "--a=1 --xla_backend_extra_options=xla_cpu_disable_loop_unrolling"),
        ("--xla_backend_extra_options=mine", "--xla_backend_extra_options=mine"),
        ("flags.txt", "flags.txt"),
    ],
)
def test_the_default_xla_flag_is_added_once_to_the_flags_of_the_user(monkeypatch, flags, expected):
    monkeypatch.setattr(os, "environ", {"XLA_FLAGS": flags})
    set_default_variables()
    set_default_variables()
    assert os.environ["XLA_FLAGS"] == expected


def test_only_the_command_line_changes_the_environment():
    """Importing starts no backend either, so a host program can still set its own XLA flags."""
    script = """
import os, sys
import jax
from jax._src import xla_bridge

environment, config = dict(os.environ), dict(jax.config.values)
import coconut_jax.methods
from coconut_jax import *
from coconut_jax.methods import *
from coconut_jax.commands.cli import console

assert dict(os.environ) == environment, os.environ.items() ^ environment.items()
assert config.items() <= jax.config.values.items()
assert not xla_bridge.backends_are_initialized()
console()
assert "xla_cpu_disable_loop_unrolling" in os.environ["XLA_FLAGS"]
"""
    environment = {name: os.environ[name] for name in ("PATH", "JAX_PLATFORMS")}
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT, env=environment)


def test_only_one_module_uses_private_jax_apis():
    sources = (ROOT / "coconut_jax").rglob("*.py")
    module_names = [path.name for path in sources if "jax._src" in path.read_text(encoding="utf-8")]
    assert module_names == ["jax_internals.py"]
