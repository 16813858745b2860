import contextlib
import importlib.util
import json

import numpy as np
import pytest
from helpers import ReferenceModel, create_small_backbone, make_random_row, save_checkpoint

from coconut_jax import CoconutError
from coconut_jax.commands.cli import main
from coconut_jax.model.architecture import Architecture
from coconut_jax.tokens.layout import Row
from coconut_jax.tools.bench import jax_timing, parity, timer, workloads
from coconut_jax.tools.bench import main as bench
from coconut_jax.tools.bench.parity import ParityCase
from coconut_jax.training.presets import resolve_settings

needs_torch = pytest.mark.skipif(
    not importlib.util.find_spec("torch"), reason="PyTorch is optional: make install-bench"
)


def test_useful_flops_match_a_manual_count_on_a_small_row():
    architecture = Architecture(vocabulary=7, context=9, width=2, layers=2, heads=1, mlp_width=3)
    row = Row(prompt=[0] * 3, thoughts=1, suffix=[0], target=[0] * 2)  # It has 6 inputs.
    layer_weights, key_value_weights = 4 * 2 * 2 + 2 * 2 * 3, 2 * 2 * 2
    first_layer = 6 * layer_weights + (1 + 2 + 3 + 4 + 5 + 6) * 2 * 2
    last_layer = 2 * key_value_weights + 4 * layer_weights + (3 + 4 + 5 + 6) * 2 * 2
    assert workloads.count_useful_flops(architecture, [row]) == 6 * (
        first_layer + last_layer + 2 * 7 * 2
    )


def test_useful_flops_of_gpt2_are_about_six_per_parameter_and_token():
    gpt2 = Architecture(50257, context=1024, width=768, layers=12, heads=12, mlp_width=3072)
    published_parameter_count = 124_439_808
    row = Row(prompt=[0], thoughts=0, suffix=[], target=[0] * 8)  # Attention is negligible here.
    expected = 6 * published_parameter_count * 8
    assert workloads.count_useful_flops(gpt2, [row]) == pytest.approx(expected, rel=0.01)


def test_speedup_ceiling_fraction_and_throughput_for_known_timings(tmp_path, monkeypatch):
    calls = []

    def call_baseline(name, *arguments):
        calls.append(name)
        is_decoding = "prepare_decoding" in calls
        return (4000 if is_decoding else 1000) if name == "time_call" else {}

    def time_training(*arguments):
        timer.time_calls(lambda _: calls.append("jax"), range(4), 1, before_call=arguments[-1])
        return {"ms": 250, "useful_tflop": 0.5}

    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # `benchmark` would leave it set.
    monkeypatch.setattr(bench, "_can_run_baseline", lambda platform: True)
    monkeypatch.setattr(parity, "make_cases", lambda *_: [])
    monkeypatch.setattr(
        bench, "start_baseline_process", lambda: contextlib.nullcontext(call_baseline)
    )
    monkeypatch.setattr(jax_timing, "time_training", time_training)
    monkeypatch.setattr(jax_timing, "time_decoding", lambda *_: {"ms": 100})
    monkeypatch.setattr(jax_timing, "measure_ceiling_tflops", lambda dtype: 10)
    model = save_checkpoint(tmp_path, create_small_backbone(context=2048))
    result = bench.benchmark(parts="prosqa_last,decode", model=str(model), examples=2, batch_size=1)
    assert (result["speedup"], result["ceiling_fraction"]) == pytest.approx((4, 0.2))
    assert [name for name in calls if name in ("jax", "time_call")][:8] == ["time_call", "jax"] * 4
    decoding = result["decoding"]["cot"]
    assert (decoding["speedup"], decoding["examples_per_second"]) == pytest.approx((40, 20))
    assert decoding["baseline"]["examples_per_second"] == pytest.approx(0.5)


def test_warm_up_is_not_timed(monkeypatch):
    clock_readings = iter([0, 100, 0, 1, 0, 5, 0, 2])
    monkeypatch.setattr(timer.time, "perf_counter", lambda: next(clock_readings))
    timing = timer.time_calls(str, range(4), warmup=1)
    assert timing == {"ms": 2000, "min_ms": 1000, "max_ms": 5000}


@needs_torch
@pytest.mark.parametrize(
    "variant", [{}, {"activation": "relu", "tied_head": False, "scale_by_layer": True}]
)
def test_the_baseline_matches_the_reference_model_and_a_parity_mismatch_raises(tmp_path, variant):
    from coconut_jax.tools.bench.baseline import (  # noqa: PLC0415
        Baseline,
        TorchCoconut,
    )

    backbone = create_small_backbone(**variant)
    model, reference = (
        TorchCoconut(save_checkpoint(tmp_path, backbone)).eval(),
        ReferenceModel(backbone),
    )
    rows = [make_random_row(np.random.default_rng(n), 9 - 2 * n, n, 2 + n) for n in range(4)]
    expected_loss = np.concatenate([reference.losses(row) for row in rows]).mean()
    assert model.compute_loss(rows).item() == pytest.approx(expected_loss, abs=1e-5)
    for batch in (rows, [row._replace(thoughts=0, suffix=[]) for row in rows]):
        assert model.decode(batch, 5) == [reference.decode(row, None, 5) for row in batch]
    with pytest.raises(CoconutError, match="fails parity: its gradient norm"):
        Baseline(model, "cpu", "float32").require_parity(
            ParityCase(rows, {"loss": expected_loss, "grad_norm": 0})
        )


@pytest.mark.release
@needs_torch
def test_bench_reports_jax_and_baseline_timings_and_writes_a_trace(tmp_path, monkeypatch, capsys):
    model = save_checkpoint(tmp_path, create_small_backbone(context=2048))
    monkeypatch.chdir(tmp_path)
    flags = f"--model={model} --examples=2 --batch_size=1 --parts=prosqa_last,decode,grpo --profile"
    assert main(["bench", *flags.split(), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["speedup"] > 1) == (result["step_ms"] < result["baseline_step_ms"])
    assert 0 < result["ceiling_fraction"] < 1  # No update can exceed the peak matmul rate.
    assert result["device"] == "cpu"
    assert list(result["decoding"]) == ["coconut", "cot"]
    for timing in result["decoding"].values():
        assert "examples_per_second" in timing["baseline"]
    assert result["grpo"]["speedup"] > 0
    assert result["training"]["prosqa_last"]["kernel_groups"]["matmuls"]["kernels"] > 10
    assert list(tmp_path.glob("runs/bench-profile/prosqa_last/**/*.xplane.pb"))


@pytest.mark.parametrize(("preset", "thought_count"), [("tiny", 6), ("small", 7)])
def test_scratch_workloads_use_only_what_the_baseline_implements(preset, thought_count):
    backbone, workload = workloads.make_scratch_workload(preset, "coconut", "float32", 64)
    (rows,) = workload.take_batches(1)
    assert not backbone.architecture.convolution_width
    assert not workload.loader.curriculum.settings.all_stages
    assert {row.thoughts for row in rows} == {thought_count}


def test_thought_count_workloads_have_the_thought_count_in_their_name(backbone):
    by_name = bench._make_thought_count_workloads(resolve_settings("paper"), backbone, 128)
    counts = {name: workload.take_batches(1)[0][0].thoughts for name, workload in by_name.items()}
    assert counts == {"coconut_6": 6, "coconut_60": 60, "pccot_6": 6, "pccot_60": 60}
