"""Detects a multi-host run, and builds the arguments for `jax.distributed.initialize`."""

import functools
import os
import re
from pathlib import Path
from typing import Any

from coconut_jax.runtime import hardware, jax_internals
from coconut_jax.runtime.errors import CoconutError

DistributedArguments = dict[str, Any]

_count_tpu_workers = functools.cache(jax_internals.count_tpu_workers)


def make_arguments_from_flags(
    coordinator: str | None, hosts: int | None, host_id: int | None
) -> DistributedArguments:
    """Returns the arguments for the values of `--coordinator`, `--hosts` and `--host_id`."""
    hostname, _, port = (coordinator or "").rpartition(":")
    if not (hostname and port.isdigit()) or hosts is None or host_id not in range(hosts):
        raise CoconutError(
            "Several hosts need --coordinator=ADDRESS:PORT, --hosts=N and a --host_id from 0 "
            "to N - 1.\nADDRESS is the address of host 0."
        )
    return {
        "coordinator_address": coordinator,
        "coordinator_bind_address": coordinator if hostname in ("localhost", "127.0.0.1") else None,
        "num_processes": hosts,
        "process_id": host_id,
        # With cluster detection on, JAX would query a cloud provider's metadata server.
        "cluster_detection_method": "deactivate",
    }


def detect_arguments_from_environment() -> DistributedArguments | None:
    """Returns the arguments for a multi-task srun step or a TPU pod, or None on a single host."""
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:  # srun sets it, and sbatch does not.
        return {"cluster_detection_method": "slurm", "local_device_ids": _choose_task_gpu_ids()}
    if os.environ.get("JAX_PLATFORMS") == "cpu" or not hardware.has_tpu():
        return None
    if workers := _read_tpu_worker_addresses():
        is_multi_host = "," in workers or int(os.environ.get("MEGASCALE_NUM_SLICES", "1")) > 1
        return {"cluster_detection_method": "gketpu"} if is_multi_host else None
    if "TPU_SKIP_MDS_QUERY" in os.environ or _count_tpu_workers() == 1:
        return None
    return {"cluster_detection_method": "gcetpu"}


def _read_tpu_worker_addresses() -> str | None:
    """Returns the comma-separated addresses of a slice's hosts, from JAX's sources in its order."""
    if not (path := os.environ.get("TPU_PROCESS_ADDRESSES_PATH")):
        return os.environ.get("TPU_PROCESS_ADDRESSES") or os.environ.get("TPU_WORKER_HOSTNAMES")
    try:
        addresses = Path(path).read_text(encoding="utf-8").strip()
    except OSError as error:
        raise CoconutError(f"TPU_PROCESS_ADDRESSES_PATH cannot be read: {error}") from error
    if not addresses:
        raise CoconutError(f"TPU_PROCESS_ADDRESSES_PATH names an empty file: {path}.")
    return addresses


def _choose_task_gpu_ids() -> list[int] | None:
    """Returns the ids of the GPUs for this Slurm task, or None to leave the choice to JAX.

    The tasks on a node divide its visible GPUs evenly. By default, JAX would use only the GPU with
    the index SLURM_LOCALID.
    """
    gpu_count = hardware.count_visible_gpus()
    if not gpu_count or os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    task_count = _count_node_tasks()
    # The value may include the GPU type, as in "a100:2".
    requested_per_task = os.environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]
    if gpu_count < task_count or requested_per_task == str(gpu_count):
        # Slurm has made only this task's own GPUs visible.
        return list(range(gpu_count))
    gpus_per_task, remainder = divmod(gpu_count, task_count)
    if remainder:
        raise CoconutError(
            f"The {task_count} tasks on this node cannot share its {gpu_count} GPUs evenly. "
            "Start one task for each GPU, or one for each node."
        )
    first_id = gpus_per_task * int(os.environ["SLURM_LOCALID"])
    return list(range(first_id, first_id + gpus_per_task))


def _count_node_tasks() -> int:
    """Returns the number of tasks on this node, from SLURM_STEP_TASKS_PER_NODE.

    Slurm writes "4(x2),3" for two nodes with four tasks and one with three.
    """
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])
    task_counts = [int(count) for count, node_count in groups for _ in range(int(node_count or 1))]
    return task_counts[int(os.environ["SLURM_NODEID"])]
