"""Compiles the steps that `train` builds, with XLA's real CUDA compiler and JAX's real bindings."""

import dataclasses
import functools
import importlib.util
import json
import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import LLAMA, ROOT, create_small_backbone, get_authors_file, make_random_row
from jax._src import compilation_cache, compiler

import coconut_jax
from coconut_jax import CoconutError
from coconut_jax.commands.cli import main
from coconut_jax.data.options import DataOptions
from coconut_jax.data.readers.files import write_examples
from coconut_jax.data.sources import open_source
from coconut_jax.data.tasks import multiplication, prontoqa, prosqa
from coconut_jax.inference import batches
from coconut_jax.inference.decode import StopCriteria, decode
from coconut_jax.methods.catalog import BUILT_IN_METHODS
from coconut_jax.methods.stage import Proofs
from coconut_jax.model import factory
from coconut_jax.model.transformer import compute_param_shapes
from coconut_jax.model.weights.backbone import Backbone, load_backbone
from coconut_jax.model.weights.configs import make_config
from coconut_jax.run.initialization import configure_backbone
from coconut_jax.runtime import devices, extras
from coconut_jax.runtime.machine import Machine
from coconut_jax.thinking.thinker import COCONUT
from coconut_jax.tokens.batching import Partition, Sizes, compute_rows_shape, make_prompt
from coconut_jax.tokens.corpus import Corpus
from coconut_jax.tools.estimation.compiler import use_compile_target
from coconut_jax.tools.estimation.gpus import GPU_SPECS, H100
from coconut_jax.training.curriculum import Curriculum
from coconut_jax.training.epochs import EpochLoader
from coconut_jax.training.optimizer import make_optimizer
from coconut_jax.training.presets import PAPER, resolve_settings
from coconut_jax.training.stage_compiler import StageCompiler
from coconut_jax.training.train_step import TrainStep

with extras.add_to_path("estimate"):
    needs_compiler = pytest.mark.skipif(
        not importlib.util.find_spec("jax_cuda13_plugin"), reason="make install-estimate"
    )
pytestmark = [pytest.mark.slow, needs_compiler]

CUDNN_FORWARD_CALL, CUDNN_BACKWARD_CALL = (
    'mock_cudnn_fmhaSoftmax"',
    'mock_cudnn_fmhaSoftmaxBackward"',
)
# For the question, the last layer computes only keys and values. So a model needs at least two
# layers to call cuDNN attention.
SMALL_GPT2 = create_small_backbone(width=128, context=1024).architecture
GROUPED_QUERY_LLAMA = dataclasses.replace(SMALL_GPT2, **LLAMA | {"width": 256, "heads": 4})


@functools.cache
def make_corpus(dataset):
    """Returns two batches of real examples from `dataset`, encoded with GPT-2's tokenizer."""
    example_factories = {
        "prosqa": lambda: prosqa.generate(prosqa.sample_paper, {"train": 256})["train"],
        "prontoqa": lambda: prontoqa.generate(5, {"train": 256})["train"],
        "multiplication": lambda: multiplication.generate(
            4, {"train": 256, "validation": 1, "test": 1}
        )["train"],
        "gsm8k": lambda: open_source(
            "gsm8k", options=DataOptions(local_files=str(get_authors_file("LICENSE").parent.parent))
        ).read_split("train")[:256],
    }
    tokenizer = load_backbone(PAPER.model, weights=False).tokenizer
    return Corpus.from_examples(tokenizer, example_factories[dataset]())


def make_stage_compiler(dataset, method):
    """Returns a `StageCompiler` for the paper's recipe, with the architecture `SMALL_GPT2`."""
    corpus = make_corpus(dataset)
    settings = resolve_settings(
        "paper", dataset, corpus.step_counts.tolist(), method=method, dtype=factory.choose_dtype()
    )
    backbone = configure_backbone(
        Backbone(SMALL_GPT2, {}, create_small_backbone().tokenizer), settings
    )
    return StageCompiler(EpochLoader.create(corpus, settings), backbone.architecture)


def trace_train_step(architecture, question_length):
    rows = [make_random_row(np.random.default_rng(n), question_length + 1, 2, 3) for n in range(16)]
    model = factory.make_model(architecture, factory.choose_dtype())
    step = TrainStep(model, make_optimizer(PAPER), Partition.from_max_rows(16, 16), seed=0)
    return step.trace(compute_rows_shape(rows, step.partition))


@pytest.mark.parametrize(
    ("device", "stage"),
    [
        ("h100", 6),  # The only full-size compilation that is not a release test.
        pytest.param("h100", 0, marks=pytest.mark.release),
        pytest.param("t4", 0, marks=pytest.mark.release),
    ],
)
def test_gpt2_on_prosqa_compiles_at_full_size_and_fits_in_memory(device, stage, tmp_path):
    result = coconut_jax.estimate("prosqa", device=device, stage=stage, output=tmp_path / "step")
    assert (result["fits"], result["batch_size"], result["updates"]) == (True, 128, 7000)
    # GPT-2's 124M float32 parameters and their two AdamW moments alone take 1.39 GiB.
    assert result["peak_gib"] > 1.39
    nominal_gib = {"h100": 80, "t4": 16}[device]
    assert 0.8 * nominal_gib < result["available_gib"] < 0.9 * nominal_gib
    if result["micro_batches"] > 1:  # The micro-batches must not be much smaller than necessary.
        assert result["peak_gib"] > result["available_gib"] / 2.5
    on_h100 = device == "h100"
    assert result["calibrated"] == on_h100
    assert (result["dtype"] == "bfloat16", result["micro_batches"] == 1) == (on_h100, on_h100)
    # With thoughts, the last layer computes only the question's keys and values.
    layer_count = 11 if stage else 12
    assert (tmp_path / "step").read_text().count(CUDNN_BACKWARD_CALL) == layer_count * on_h100


def list_methods_with_distinct_programs():
    """Returns one method for each distinct last-stage program.

    Two last stages differ only in array sizes if they have the same thinker, and either both or
    neither of them has thoughts.
    """
    methods = {}
    for method in BUILT_IN_METHODS:
        stage = Curriculum(resolve_settings("paper", method=method), Proofs(6, 50)).stages[-1]
        methods.setdefault((stage.thinker, stage.layout(stage.level, 6).thoughts > 0), method)
    return list(methods.values())


@pytest.mark.release
@pytest.mark.parametrize("method", list_methods_with_distinct_programs())
def test_the_last_stage_of_every_method_compiles(method):
    with use_compile_target(H100):
        stage_compiler = make_stage_compiler("prosqa", method)
        compiled = stage_compiler.compile_stage(stage_compiler.loader.curriculum.last_stage)
    assert CUDNN_BACKWARD_CALL in compiled.executable.as_text()


@pytest.mark.release
@pytest.mark.parametrize(
    ("architecture", "question_length"), [(SMALL_GPT2, 583), (GROUPED_QUERY_LLAMA, 584)]
)
def test_the_decoder_compiles(architecture, question_length):
    rows = [make_random_row(np.random.default_rng(n), question_length + 1, 6, 0) for n in range(8)]
    inputs = make_prompt(rows, Sizes.from_rows(rows).compute_shape(8)), np.zeros((8, 1), np.int32)
    with use_compile_target(H100):
        model = factory.make_model(architecture, "bfloat16")
        jitted = batches.get_jitted_function(decode)
        traced = jitted.trace(
            model, COCONUT, StopCriteria((0,), 9), compute_param_shapes(architecture), *inputs
        )
        assert CUDNN_FORWARD_CALL in traced.lower().compile().as_text()


@pytest.mark.release
@pytest.mark.parametrize(
    ("architecture", "mesh", "question_length"),
    [
        (SMALL_GPT2, "data=8", 583),
        (SMALL_GPT2, "fsdp=8", 584),
        (SMALL_GPT2, "data=4,tensor=2", 583),
        (GROUPED_QUERY_LLAMA, "data=1", 583),
        # The tensor axis divides the number of query heads, but not the number of key heads.
        (GROUPED_QUERY_LLAMA, "data=2,fsdp=2,tensor=2", 584),
    ],
)
def test_sharded_steps_and_grouped_query_attention_compile(architecture, mesh, question_length):
    with use_compile_target(H100, 8, mesh):
        text = trace_train_step(architecture, question_length).lower().compile().as_text()
    assert CUDNN_BACKWARD_CALL in text
    assert ("all-reduce" in text) == (mesh != "data=1")


RECIPES = [
    *(("prosqa", method) for method in BUILT_IN_METHODS),
    *((dataset, "coconut") for dataset in ("prontoqa", "gsm8k", "multiplication")),
    ("prontoqa", "cot"),
    ("gsm8k", "sim_cot"),
    ("multiplication", "icot_kd"),
]


@pytest.mark.parametrize(
    ("dataset", "method"),
    [
        pytest.param(*recipe, marks=[] if recipe == ("gsm8k", "sim_cot") else pytest.mark.release)
        for recipe in RECIPES
    ],
)
def test_every_distinct_stage_of_a_paper_recipe_lowers_for_cuda_and_for_a_tpu(dataset, method):
    def list_stages_without_kernel(kernel, platform):
        """Returns the stages whose program, lowered for `platform`, does not call `kernel`."""
        stage_compiler, stage_indices = make_stage_compiler(dataset, method), []
        program_keys = [
            (stage.thinker, stage.layout(stage.level, 6).thoughts > 0)
            for stage in stage_compiler.loader.curriculum.stages
        ]
        for stage_index, program_key in enumerate(program_keys):
            if (dataset, method) != ("prosqa", "coconut") and program_key in program_keys[
                stage_index + 1 :
            ]:
                # It differs from a later stage only in sizes. Coconut on ProsQA covers those.
                continue
            step = stage_compiler.get_train_step(stage_index)
            traced = step.trace(stage_compiler.get_shape(stage_index, step))
            if kernel not in traced.lower(lowering_platforms=(platform,)).as_text():
                stage_indices.append(stage_index)
        return stage_indices

    # In stage 2 of icot_kd, the output of the emulator's last layer is unused.
    expected = [2] if method == "icot_kd" else []
    with use_compile_target(H100):
        assert list_stages_without_kernel("mock_cudnn_fmhaSoftmaxBackward", "cuda") == expected
    with devices.use_mesh(
        described=Machine(jax.devices(), "tpu", "TPU v5 lite", 5, 16 * 2**30, is_attached=False)
    ):
        assert list_stages_without_kernel("tpu_custom_call", "tpu") == expected


def compute_cache_key():
    """Returns the compilation cache key of the train step on eight GPUs."""

    class CacheKeyComputed(Exception):
        pass

    def raise_cache_key(backend, module, gpus, options, *_, **__):
        raise CacheKeyComputed(compilation_cache.get_cache_key(module, gpus, options, backend))

    with use_compile_target(H100, 8), pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "compile_or_get_cached", raise_cache_key)
        with pytest.raises(CacheKeyComputed) as raised:
            trace_train_step(SMALL_GPT2, 583).lower().compile()
    return str(raised.value)


@pytest.mark.release
def test_two_processes_get_the_same_cache_key_on_several_gpus():
    script = f"import runpy; print(runpy.run_path({__file__!r})['compute_cache_key']())"
    subprocess_key = subprocess.check_output(
        [sys.executable, "-c", script], cwd=ROOT / "tests", text=True
    )
    assert subprocess_key.strip() == compute_cache_key()


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    """The arguments of `estimate` for a small model that has a config but no weights."""
    directory = tmp_path_factory.mktemp("model")
    backbone = create_small_backbone(width=128, layers=1)
    backbone.tokenizer.save(directory)
    token_ids = {"bos_token_id": None, "eos_token_id": backbone.tokenizer.eos}
    architecture = dataclasses.replace(backbone.architecture, context=2048)
    make_config(architecture, **token_ids).save_pretrained(directory)
    examples = prosqa.generate(prosqa.sample_tiny, {"train": 200})["train"]
    write_examples(directory / "graphs.json", examples)
    return [
        "estimate",
        f"--dataset={directory}/graphs.json",
        f"--model={directory}",
        "--method=no_cot",
    ]


def test_the_command_labels_times_as_estimates_and_does_not_overwrite_its_output(
    arguments, capsys, tmp_path
):
    command = [*arguments, "--device=A100_80GBx8", f"--output={tmp_path}/step"]
    assert main(command) == 0
    lines = capsys.readouterr().out.splitlines()
    assert "8 x NVIDIA A100-SXM4-80GB (data=8) in bfloat16" in lines[0]
    assert [line.startswith("Estimated") for line in lines[2:4]] == [True, True]
    assert main(command) == 1
    assert "exists" in capsys.readouterr().err


@pytest.mark.release
def test_a_step_that_is_too_large_does_not_fit(arguments, capsys, monkeypatch):
    monkeypatch.setitem(GPU_SPECS, "l4", dataclasses.replace(GPU_SPECS["l4"], memory_gib=0.02))
    assert main([*arguments, "--device=l4", "--micro_batch_size=128", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["fits"], result["micro_batches"]) == (False, 1)


def test_a_stage_after_the_last_is_an_error(arguments):
    options = dict(flag[2:].split("=") for flag in arguments[1:])
    with pytest.raises(CoconutError, match="--stage should be from 0 to 0"):
        coconut_jax.estimate(device="h100", stage=1, **options)
