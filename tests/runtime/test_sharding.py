import os
import runpy
import subprocess
import sys

import pytest
from helpers import ROOT, make_device_count_flags

METHOD_PARAMETERS = "lora_method and codi"  # CODI's feedback function has parameters to shard.


@pytest.mark.parametrize(
    "selection",
    [
        pytest.param(METHOD_PARAMETERS, marks=pytest.mark.slow, id="method parameters"),
        pytest.param(f"not ({METHOD_PARAMETERS})", marks=pytest.mark.release, id="all others"),
    ],
)
def test_on_eight_devices(selection):
    command = [sys.executable, "-m", "pytest", "tests/runtime/on_eight_devices.py", "-k", selection]
    subprocess.run(
        command, check=True, cwd=ROOT, env=os.environ | {"XLA_FLAGS": make_device_count_flags(8)}
    )


def test_the_documented_memory_of_llama_3_8b_matches_the_computed_table():
    script = runpy.run_path(str(ROOT / "experiments/llama_memory.py"))
    # The published parameter count, plus 3 marker tokens in the embedding and in the output head.
    assert script["PARAMETERS"] == 8_030_261_248 + 2 * 3 * 4096
    assert script["table"]() in (ROOT / "docs/scaling.md").read_text(encoding="utf-8")
