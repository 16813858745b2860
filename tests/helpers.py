"""Shared test utilities: a small model, a toy data set, and a NumPy reference for Coconut."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax import traverse_util
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import coconut_jax
from coconut_jax.data.example import Example
from coconut_jax.methods.stage import Proofs
from coconut_jax.model.architecture import Architecture
from coconut_jax.model.transformer import Transformer, compute_param_shapes
from coconut_jax.model.weights.backbone import Backbone
from coconut_jax.model.weights.configs import make_config
from coconut_jax.model.weights.pretrained import get_hugging_face_name, is_transposed
from coconut_jax.run import checkpoints
from coconut_jax.run.saved import SavedRun
from coconut_jax.thinking.thinker import COCONUT
from coconut_jax.tokens.batching import Partition, compute_rows_shape, make_micro_batches
from coconut_jax.tokens.layout import Row, encode_examples, split_into_segments
from coconut_jax.tokens.tokenizer import Tokenizer
from coconut_jax.training.curriculum import Curriculum
from coconut_jax.training.loss import compute_loss_and_grad
from coconut_jax.training.presets import resolve_settings, select_used_flags

ROOT = Path(__file__).parent.parent
DROPOUT = dict.fromkeys(("embedding_dropout", "attention_dropout", "residual_dropout"), 0.1)
LLAMA = {
    "family": "llama",
    "activation": "silu",
    "key_heads": 1,
    "embedding_dropout": 0,
    "residual_dropout": 0,
}
# For a byte-level tokenizer without markers. The last two characters are the space and the newline.
CHARACTER_VOCABULARY = {chr(33 + i): i for i in range(88)} | {"Ġ": 88, "Ċ": 89, "<|endoftext|>": 90}


def get_authors_file(name, directory="prosqa"):
    path = ROOT.parent / "shared" / "data" / directory / name
    if not path.exists():
        pytest.skip(f"the authors' {name} is not beside the checkout, in shared/data/{directory}")
    return path


def make_toy_example(n):
    """Returns a parity question about `n`, with `n % 3` steps. Its length depends on `n % 4`."""
    question = f"{'Well, ' * (n % 4)}is {n} odd?"
    return Example(question, ("Halve it.", "See what is left.")[: n % 3], "yes" if n % 2 else "no")


EXAMPLES = {
    "train": [make_toy_example(n) for n in range(22)],
    "validation": [make_toy_example(n) for n in range(22, 28)],
    "test": [make_toy_example(n) for n in range(28, 35)],
}
RECORDS = {split: [e.to_record() for e in examples] for split, examples in EXAMPLES.items()}
QUICK = {
    "preset": "paper",
    "batch_size": 8,
    "max_stage": 2,
    "epochs_per_stage": 1,
    "epochs": 5,
    "learning_rate": 0.02,
    "max_new_tokens": 16,
}


def drop_unused_settings(settings, overrides):
    """Returns `settings` updated with `changes`, without the settings that the method refuses."""
    flags = settings | overrides
    return select_used_flags(flags["preset"], "", flags) | overrides


def train_quickly(dataset, checkpoint, workdir, **overrides):
    flags = drop_unused_settings(QUICK, overrides)
    return coconut_jax.train(dataset, workdir=workdir, model=str(checkpoint), **flags)


def make_stage_rows(backbone, examples, stage, **settings):
    """Returns `examples` as rows in the layout of `stage`, and that stage's thinker."""
    curriculum = Curriculum(resolve_settings("paper", **settings), Proofs(2))
    rows = [
        curriculum.get_layout(stage, len(e.steps)).build_row(backbone.tokenizer, e)
        for e in encode_examples(backbone.tokenizer, examples)
    ]
    return rows, curriculum.stages[stage].thinker


def compute_gradient_part(select, backbone, rows, thinker, params=None):
    """Returns `select(gradient)` for `rows`. XLA compiles only what that result depends on."""
    model, partition = Transformer(backbone.architecture), Partition(1, 1, len(rows))
    batches = make_micro_batches(rows, compute_rows_shape(rows, partition), partition)
    compute = jax.jit(lambda *x: select(compute_loss_and_grad(model, *x, thinker=thinker)))
    return compute(params or backbone.params, batches)


def compute_losses(backbone, rows, thinker=COCONUT, params=None):
    """Returns a `Gradient` without `grads`, for a third of the compile time."""
    return compute_gradient_part(lambda x: x._replace(grads=None), backbone, rows, thinker, params)


def make_train_command(dataset, checkpoint, workdir, **overrides):
    flags = {"dataset": dataset, "model": checkpoint, "workdir": workdir} | QUICK | overrides
    return ["train", *(f"--{name}={value}" for name, value in flags.items())]


def start_command(*arguments, **environment):
    command, pipe = [sys.executable, "-m", "coconut_jax", *map(str, arguments)], subprocess.PIPE
    return subprocess.Popen(
        command, stdout=pipe, stderr=pipe, text=True, env=os.environ | environment
    )


def wait_for_exit(process, timeout=600):
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run_command(*arguments, **environment):
    return wait_for_exit(start_command(*arguments, **environment))


def wait_for_update(workdir, step, process):
    """Blocks until the run in `workdir` has logged update `step`. Fails if `process` exits."""
    metrics_path = Path(workdir, "metrics.jsonl")
    while not (metrics_path.exists() and f'{{"step": {step},' in metrics_path.read_text()):
        assert process.poll() is None, process.communicate()
        time.sleep(0.005)


def make_device_count_flags(count):
    return f"{os.environ['XLA_FLAGS']} --xla_force_host_platform_device_count={count}"


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def read_losses(workdir):
    return [line["loss"] for line in read_lines(Path(workdir, "metrics.jsonl")) if "loss" in line]


def assert_tensorboard_has_the_losses(workdir):
    events = EventAccumulator(f"{workdir}/tensorboard").Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == list(
        enumerate(read_losses(workdir), 1)
    )


def assert_same_run(workdir, expected_results):
    """Asserts that the run in `workdir` is bit-identical to the run of `expected_results`.

    Compares the metrics, the last checkpoint with its optimizer state, and the best checkpoint.
    """

    def read_run_state(directory):
        run = SavedRun.open(directory)
        newest_step = checkpoints.list_steps(run.directory.checkpoints)[0]
        last_progress = checkpoints.read_progress(run.directory.checkpoints, newest_step)
        # The checkpoint may have been saved on a different mesh.
        single_device = jax.sharding.make_single_device_sharding(jax.devices()[0])
        optimizer_state = ocp.StandardCheckpointHandler().restore(
            run.directory.checkpoints / str(last_progress.step) / "optimizer",
            args=ocp.args.StandardRestore(fallback_sharding=single_device),
        )
        return (
            run.complete,
            run.checkpoint.step,
            run.params,
            last_progress.checksums,
            optimizer_state,
        )

    expected_workdir = Path(expected_results["workdir"])
    for name in {"metrics.jsonl", *(path.name for path in expected_workdir.glob("*.jsonl"))}:
        assert Path(workdir, name).read_text() == (expected_workdir / name).read_text()
    assert_tensorboard_has_the_losses(workdir)
    jax.tree.map(
        np.testing.assert_array_equal, read_run_state(workdir), read_run_state(expected_workdir)
    )


TEXTS = [text for example in EXAMPLES["train"] for text in split_into_segments(example)]


def create_small_backbone(texts=TEXTS, tokenizer=None, **overrides):
    tokenizer = tokenizer or Tokenizer.from_words(texts)
    sizes = {"context": 48, "width": 16, "layers": 2, "heads": 2, "mlp_width": 32}
    architecture = Architecture(**{"vocabulary": len(tokenizer)} | sizes | DROPOUT | overrides)
    rng = np.random.default_rng(0)
    params = jax.tree.map_with_path(
        lambda path, x: np.float32(0.3 * rng.normal(size=x.shape) + (path[-1].key == "scale")),
        compute_param_shapes(architecture),
    )
    return Backbone(architecture, params, tokenizer)


def to_named_tensors(params, family="gpt2"):
    return {
        get_hugging_face_name(k, family): np.array(
            v.T if is_transposed(k, family) else v, order="C"
        )
        for k, v in traverse_util.flatten_dict(params).items()
    }


def save_checkpoint(directory, backbone):
    architecture, params, tokenizer = backbone
    tokenizer.save(directory)
    make_config(architecture, bos_token_id=None, eos_token_id=tokenizer.eos).save_pretrained(
        directory
    )
    tensors = to_named_tensors(params, architecture.family)
    safetensors.numpy.save_file(tensors, directory / "model.safetensors")
    return directory


def make_random_row(rng, question, thoughts, target, markers=True):
    prompt, suffix, target = (
        rng.integers(256, size=n).tolist() for n in (question, int(markers), target)
    )
    return Row(prompt, thoughts, suffix, target)


class ReferenceModel:
    """Coconut on GPT-2 in float64 NumPy, implemented independently of the package's model.

    It processes one example at a time and has no KV cache: each thought and each generated token
    takes a full forward pass. `table` is the embedding matrix, and `head` is the output matrix.
    """

    def __init__(self, backbone):
        self.architecture = backbone.architecture
        self.weights = {
            k: v.astype(np.float64) for k, v in to_named_tensors(backbone.params).items()
        }
        self.table = self.weights["wte.weight"]
        self.head = self.weights.get("lm_head.weight", self.table)

    def apply_layer_norm(self, x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def apply_dense(self, x, name):
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def hidden(self, inputs, layer_hook=lambda layer, x: x):
        """Returns the final hidden states. `layer_hook` can replace each layer's input."""
        length = len(inputs)
        x = np.array(inputs) + self.weights["wpe.weight"][:length]
        for depth, i in enumerate(self.architecture.layer_order or range(self.architecture.layers)):
            x = layer_hook(depth, x)
            qkv = self.apply_dense(self.apply_layer_norm(x, f"h.{i}.ln_1"), f"h.{i}.attn.c_attn")
            q, k, v = qkv.reshape(length, 3, self.architecture.heads, -1).transpose(1, 2, 0, 3)
            scale = np.sqrt(q.shape[-1]) * (depth + 1 if self.architecture.scale_by_layer else 1)
            weights = np.exp(q @ k.swapaxes(1, 2) / scale) * np.tri(length)
            attention_output = weights / weights.sum(-1, keepdims=True) @ v
            x = x + self.apply_dense(
                attention_output.swapaxes(0, 1).reshape(length, -1), f"h.{i}.attn.c_proj"
            )
            y = self.apply_dense(self.apply_layer_norm(x, f"h.{i}.ln_2"), f"h.{i}.mlp.c_fc")
            gelu = y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3)))
            y = y.clip(0) if self.architecture.activation == "relu" else gelu
            x = x + self.apply_dense(y, f"h.{i}.mlp.c_proj")
        return self.apply_layer_norm(x, "ln_f")

    def inputs(self, row, fixed_thoughts=None):
        """Returns the input vectors of the prompt, the thoughts and the suffix of `row`."""
        inputs = list(self.table[row.prompt])
        for i in range(row.thoughts):
            inputs.append(self.hidden(inputs)[-1] if fixed_thoughts is None else fixed_thoughts[i])
        return inputs + list(self.table[row.suffix])

    def losses(self, row, fixed_thoughts=None, **options):
        """Returns the cross-entropy of each target token. `options` are passed to `hidden`."""
        hidden = self.hidden(
            self.inputs(row, fixed_thoughts) + list(self.table[row.target[:-1]]), **options
        )
        logits = hidden[-len(row.target) :] @ self.head.T
        return np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(logits)), row.target]

    def decode(self, row, eos, max_new_tokens):
        """Returns the greedily generated tokens."""
        inputs, tokens = self.inputs(row), []
        while (
            len(tokens) < max_new_tokens
            and eos not in tokens
            and len(inputs) < self.architecture.context
        ):
            tokens.append(int((self.head @ self.hidden(inputs)[-1]).argmax()))
            inputs.append(self.table[tokens[-1]])
        return tokens


def read_code_blocks(page, language="python"):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@contextlib.contextmanager
def record_compilations():
    """Yields a list of the names of the programs that JAX compiles or loads from its disk cache."""
    names = []

    def record_event(event, duration, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
