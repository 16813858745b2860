"""Detects the machine's accelerator, whether or not JAX can use it.

The Makefile runs this file with the system's Python before anything is installed, so it uses only
the standard library and the syntax of Python 3.8. It prints the name of this package's extra that
installs the matching build of JAX.
"""

from __future__ import annotations

import os
import shutil
import subprocess
from pathlib import Path

# PCI ids of Google, and of its TPUs from v2 to 8t, as listed in JAX.
GOOGLE_VENDOR_ID = "0x1ae0"
TPU_DEVICE_IDS = {
    *("0x0027", "0x0056", "0x005e", "0x0062", "0x0063"),
    *("0x006f", "0x0076", "0x0083", "0x007c"),
}


def has_tpu(root: Path = Path("/")) -> bool:
    """Returns whether sysfs, under the file system root `root`, lists a TPU as a PCI device."""
    for device in root.glob("sys/bus/pci/devices/*"):
        vendor_id, device_id = (
            (device / name).read_text().strip() for name in ("vendor", "device")
        )
        if vendor_id == GOOGLE_VENDOR_ID and device_id in TPU_DEVICE_IDS:
            return True
    return False


def detect_jax_extra(root: Path = Path("/")) -> str:
    """Returns the extra to install: "tpu", "cuda13", "cuda12", "cuda12-volta" or "cpu"."""
    if has_tpu(root):
        return "tpu"
    if gpus := _query_nvidia_gpus():
        if any(float(capability) < 7.5 for _, capability in gpus):
            return "cuda12-volta"  # CUDA 13 and cuDNN 9.11 dropped the GPUs before Turing.
        supports_cuda13 = all(int(driver.split(".")[0]) >= 580 for driver, _ in gpus)
        return "cuda13" if supports_cuda13 else "cuda12"
    return "cuda12" if any(root.glob("dev/nvidia[0-9]*")) else "cpu"


def count_visible_gpus() -> int:
    """Returns the number of NVIDIA GPUs that this process may use."""
    if (visible_ids := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return len(_query_nvidia_gpus())
    return sum(gpu_id.strip() not in ("", "-1", "NoDevFiles") for gpu_id in visible_ids.split(","))


def _query_nvidia_gpus() -> list[list[str]]:
    """Returns the driver version and compute capability of each GPU that nvidia-smi lists."""
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return [] if result.returncode else [line.split(",") for line in result.stdout.splitlines()]


if __name__ == "__main__":
    print(detect_jax_extra())
