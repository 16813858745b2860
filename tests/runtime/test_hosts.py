import json
import os
import signal
import socket

import pytest
from helpers import (
    assert_same_run,
    make_device_count_flags,
    make_train_command,
    read_lines,
    read_losses,
    start_command,
    train_quickly,
    wait_for_exit,
    wait_for_update,
)
from jax._src import xla_bridge
from jax._src.clusters import ClusterEnv, cloud_tpu_cluster

from coconut_jax import CoconutError
from coconut_jax.runtime import clusters, hardware, hosts

SETTINGS = {
    "min_epoch_size": 200,
    "learning_rate": 1e-3,
    "stage_mixing": 0.3,
    "max_stage": 1,
    "epochs": 3,
}


@pytest.fixture
def join_in_environment(monkeypatch):
    """A function that calls `hosts.join` in a fake environment, without any network access.

    JAX's real cluster detection runs. The function returns the detected process count, process id
    and local device ids, or None if `hosts.join` does not initialize the distributed runtime.
    """

    class DetectionFinished(Exception):
        pass

    def detect_and_stop(*arguments):
        raise DetectionFinished(*original_detect(*arguments))

    def run_join(environment, tpu_workers=0, is_jax_initialized=False):
        endpoints = ",".join(f"w:{i}:127.0.0.{i + 1}" for i in range(tpu_workers))
        metadata = {
            "worker-network-endpoints": endpoints,
            "agent-worker-number": "1",
            "tpu-env": "",
        }
        monkeypatch.setattr(os, "environ", {"PATH": ""} | environment)
        monkeypatch.setattr(hardware, "has_tpu", lambda: tpu_workers > 0)
        monkeypatch.setattr(cloud_tpu_cluster, "running_in_cloud_tpu_vm", tpu_workers > 0)
        monkeypatch.setattr(cloud_tpu_cluster, "get_metadata", lambda key: (metadata[key], 200))
        monkeypatch.setattr(xla_bridge, "backends_are_initialized", lambda: is_jax_initialized)
        clusters._count_tpu_workers.cache_clear()
        try:
            return hosts.join()
        except DetectionFinished as detected:
            return detected.args[1:]

    original_detect = ClusterEnv.auto_detect_unset_distributed_params
    monkeypatch.setattr(ClusterEnv, "auto_detect_unset_distributed_params", detect_and_stop)
    return run_join


@pytest.mark.parametrize(
    ("environment", "tpu_workers"),
    [
        ({}, 0),
        ({"SLURM_NTASKS": "4"}, 0),
        ({"SLURM_STEP_NUM_TASKS": "1"}, 0),
        ({}, 1),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, 4),
        ({"TPU_SKIP_MDS_QUERY": "1"}, 4),
    ],
)
def test_join_does_nothing_on_a_single_host_even_after_jax_is_initialized(
    join_in_environment, environment, tpu_workers
):
    assert join_in_environment(environment, tpu_workers, is_jax_initialized=True) is None


def test_tpu_pod_workers_join_unless_jax_is_already_initialized(join_in_environment):
    assert join_in_environment({}, tpu_workers=4) == (4, 1, None)
    environment = {"TPU_WORKER_HOSTNAMES": "127.0.0.1,127.0.0.2", "TPU_WORKER_ID": "1"}
    assert join_in_environment(environment, tpu_workers=2) == (2, 1, None)
    with pytest.raises(CoconutError, match=r"Call coconut_jax\.join\(\) before"):
        join_in_environment({}, tpu_workers=4, is_jax_initialized=True)


def test_a_file_of_tpu_addresses_overrides_the_other_variables(join_in_environment, tmp_path):
    path = tmp_path / "addresses"
    environment = {"TPU_PROCESS_ADDRESSES_PATH": str(path), "TPU_WORKER_ID": "1"}
    environment |= {"TPU_WORKER_HOSTNAMES": "localhost"}
    with pytest.raises(CoconutError, match="TPU_PROCESS_ADDRESSES_PATH cannot be read"):
        join_in_environment(environment, tpu_workers=1)
    path.write_text("\n")
    with pytest.raises(CoconutError, match="names an empty file"):
        join_in_environment(environment, tpu_workers=1)
    path.write_text("127.0.0.1:8471,127.0.0.2:8471,127.0.0.3:8471\n")
    assert join_in_environment(environment, tpu_workers=1) == (3, 1, None)


def make_srun_environment(tasks_per_node, local_id, visible_gpus, **extra_variables):
    """Returns the environment variables that srun sets for task 5 of 8, on the second node."""
    slurm = {"JOB_ID": 1, "STEP_NODELIST": "n[1-2]", "NTASKS": 8, "STEP_NUM_TASKS": 8, "PROCID": 5}
    slurm |= {
        "NODEID": 1,
        "LOCALID": local_id,
        "STEP_TASKS_PER_NODE": tasks_per_node,
        **extra_variables,
    }
    return {f"SLURM_{name}": str(value) for name, value in slurm.items()} | {
        "CUDA_VISIBLE_DEVICES": visible_gpus
    }


@pytest.mark.parametrize(
    ("environment", "expected_gpu_ids"),
    [
        (make_srun_environment("4(x2)", 3, "0,1,2,3"), [3]),
        (make_srun_environment("4(x2)", 3, "0", GPUS_PER_TASK=1), [0]),
        (make_srun_environment("4(x2)", 3, "0,1,2,3", GPUS_PER_TASK=1), [3]),
        (make_srun_environment("1(x2)", 0, "0,1,2,3"), [0, 1, 2, 3]),
        (make_srun_environment("4,2", 1, "0,1,2,3"), [2, 3]),
        (make_srun_environment("2(x2)", 1, "0,1", GPUS_PER_TASK="a100:2"), [0, 1]),
        (make_srun_environment("1(x2)", 0, "0,1,2,3") | {"JAX_LOCAL_DEVICE_IDS": "2"}, [2]),
    ],
)
def test_slurm_tasks_divide_the_gpus_of_a_node(join_in_environment, environment, expected_gpu_ids):
    assert join_in_environment(environment) == (8, 5, expected_gpu_ids)


def test_a_gpu_count_not_divisible_by_the_task_count_is_an_error(join_in_environment):
    with pytest.raises(CoconutError, match="3 tasks on this node cannot share its 4 GPUs"):
        join_in_environment(make_srun_environment("3(x2)", 0, "0,1,2,3"))


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def start_two_hosts(dataset, checkpoint):
    """A function that starts `train` in two processes on loopback, with two CPU devices each."""

    def start_processes(workdir, slurm=False):
        command = [
            *make_train_command(dataset, checkpoint, workdir, **SETTINGS),
            "--mesh=fsdp=2,tensor=2",
        ]
        address, processes = f"127.0.0.1:{find_free_port()}", []
        for host_id in range(2):
            flags, variables = [f"--coordinator={address}", "--hosts=2", f"--host_id={host_id}"], {}
            if slurm:
                flags = []
                variables = {
                    f"JAX_COORDINATOR_{name}": address for name in ("ADDRESS", "BIND_ADDRESS")
                }
                slurm_variables = {
                    "JOB_ID": 1,
                    "STEP_NODELIST": "localhost",
                    "PROCID": host_id,
                    "LOCALID": host_id,
                }
                slurm_variables |= {"NTASKS": 2, "STEP_NUM_TASKS": 2}
                variables |= {
                    f"SLURM_{name}": str(value) for name, value in slurm_variables.items()
                }
            processes.append(
                start_command(
                    *command, *flags, "--json", XLA_FLAGS=make_device_count_flags(2), **variables
                )
            )
        return processes

    return start_processes


@pytest.fixture(scope="module")
def two_host_run(start_two_hosts, tmp_path_factory):
    """The results of an uninterrupted run on two hosts."""
    leader, follower = map(wait_for_exit, start_two_hosts(tmp_path_factory.mktemp("hosts")))
    assert (leader.returncode, follower.returncode) == (0, 0), leader.stderr + follower.stderr
    assert (follower.stdout, "Training" in follower.stderr) == ("", False)
    return json.loads(leader.stdout)


@pytest.mark.slow
def test_two_hosts_match_single_device_losses_and_count_each_example_once(
    two_host_run, dataset, checkpoint, tmp_path
):
    single_host_run = train_quickly(dataset, checkpoint, tmp_path, **SETTINGS)
    assert read_losses(two_host_run["workdir"]) == pytest.approx(read_losses(tmp_path), abs=1e-4)
    assert (two_host_run["examples"], two_host_run["mesh"]) == (7, {"fsdp": 2, "tensor": 2})
    actual, expected = (
        read_lines(f"{run['workdir']}/predictions/test.jsonl")
        for run in (two_host_run, single_host_run)
    )
    assert [(prediction["question"], prediction["text"]) for prediction in actual] == [
        (prediction["question"], prediction["text"]) for prediction in expected
    ]


@pytest.mark.release
def test_two_hosts_resume_after_sigterm_to_one_and_after_sigkill_to_either(
    start_two_hosts, two_host_run, tmp_path, mesh
):
    processes = start_two_hosts(tmp_path)
    wait_for_update(tmp_path, 10, processes[0])
    processes[1].send_signal(signal.SIGTERM)
    assert [wait_for_exit(process, timeout=30).returncode for process in processes] == [143, 143]
    assert (tmp_path / "checkpoints" / str(len(read_losses(tmp_path)))).exists()

    for killed_host, update in (1, 40), (0, 65):
        processes = start_two_hosts(tmp_path)
        wait_for_update(tmp_path, update, processes[0])
        processes[killed_host].kill()
        assert all(wait_for_exit(process, timeout=120).returncode for process in processes)
    assert [
        wait_for_exit(process).returncode for process in start_two_hosts(tmp_path, slurm=True)
    ] == [0, 0]
    assert_same_run(tmp_path, two_host_run)
