"""The notebooks at a reduced size, in an environment like Colab's, where they must install."""

import importlib.metadata
import json
import shutil
import subprocess
import sys

import nbclient
import nbformat
import pytest
from helpers import ROOT
from nbclient.exceptions import CellExecutionError, DeadKernelError

FLAGS = {  # The first must get as far as a stage with a thought.
    "first_run": {"max_steps": 36, "batch_size": 512, "epochs_per_stage": 1, "eval_examples": 8},
    "analyses": {"max_steps": 2, "epochs": 1, "eval_examples": 8},
}
COLAB_PYTHON = "3.13"
# Colab's kernel has loaded these before the first cell runs.
PRELUDE = "import google.protobuf, matplotlib.pyplot, numpy"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A checkout, and a kernel with Colab's packages but not the project."""
    home = tmp_path_factory.mktemp("notebooks")
    skipped = shutil.ignore_patterns(".*", "runs", "prepared", "build", "*.egg-info")
    shutil.copytree(ROOT, home / "checkout", ignore=skipped)
    uv, python = [sys.executable, "-m", "uv", "--quiet"], str(home / "venv/bin/python")
    subprocess.run([*uv, "venv", "--python", COLAB_PYTHON, home / "venv"], check=True)
    pinned = ["--python", python, "--requirement", ROOT / "tests/colab.txt"]
    subprocess.run([*uv, "pip", "install", *pinned], check=True)
    command = [python, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (home / "kernels/colab").mkdir(parents=True)
    spec = {"argv": command, "display_name": "colab", "language": "python"}
    (home / "kernels/colab/kernel.json").write_text(json.dumps(spec))
    return home


def execute_notebook(home, name):
    """Returns the outputs of all cells."""
    directory = home / "checkout/experiments"
    notebook = nbformat.read(directory / f"{name}.ipynb", as_version=4)
    notebook.cells[1].source += f"\nFLAGS = {FLAGS[name]}\n{PRELUDE}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JUPYTER_PATH", str(home))
        patch.setenv("TFDS_DATA_DIR", str(home / "tfds"))
        patch.delenv("PYTHONPATH", raising=False)
        nbclient.execute(notebook, cwd=str(directory), kernel_name="colab", timeout=900)
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


@pytest.fixture(scope="module")
def site_packages(home):
    """The kernel's packages after a first execution, which installs and then stops."""
    with pytest.raises((CellExecutionError, DeadKernelError), match=r"restarts once|Kernel died"):
        execute_notebook(home, "first_run")
    (directory,) = home.glob("venv/lib/*/site-packages")
    return directory


@pytest.mark.release
@pytest.mark.parametrize(
    ("name", "picture_count", "expected_text"),
    [
        ("first_run", 1, "thought 1: "),
        ("analyses", 13, "This model has pauses"),
    ],
)
def test_a_notebook_runs_after_it_has_upgraded_jax(
    home, site_packages, name, picture_count, expected_text
):
    distributions = importlib.metadata.distributions(path=[str(site_packages)])
    versions = {distribution.name: distribution.version for distribution in distributions}
    assert versions["jax"] == versions["jaxlib"] != "0.7.2"
    assert (site_packages / "coconut_jax/tools/analysis/report/report.js").exists()
    outputs = execute_notebook(home, name)
    assert sum("image/png" in output.get("data", {}) for output in outputs) == picture_count
    assert expected_text in "".join(output.get("text", "") for output in outputs)


def test_both_notebooks_install_alike():
    first, second = (nbformat.read(ROOT / f"experiments/{name}.ipynb", 4) for name in FLAGS)
    assert first.cells[2].source == second.cells[2].source
