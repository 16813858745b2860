"""Tests that need a process with 8 CPU devices. `test_sharding.py` runs them."""

import dataclasses
import functools
import math
import re
from typing import NamedTuple

import jax
import numpy as np
import pytest
from helpers import (
    EXAMPLES,
    LLAMA,
    create_small_backbone,
    make_random_row,
    make_stage_rows,
    save_checkpoint,
)

from coconut_jax.model import layer_stack, lora
from coconut_jax.model.ops import kernels, paged_cache
from coconut_jax.model.ops.layer_ops import Backend
from coconut_jax.model.transformer import Transformer
from coconut_jax.model.weights import pretrained
from coconut_jax.model.weights.backbone import load_backbone
from coconut_jax.runtime import devices, sharding
from coconut_jax.tokens.batching import Partition, compute_rows_shape
from coconut_jax.training import memory
from coconut_jax.training.optimizer import make_optimizer
from coconut_jax.training.presets import PAPER
from coconut_jax.training.train_step import TrainStep, compute_gradient

# No model dimension is a multiple of 7 or 19. So in a compiled program, a multiple of 7 identifies
# a batch axis, and 19 identifies the axis of question positions.
BATCH_SIZE, QUESTION_LENGTH = 56, 19
ROWS = [
    make_random_row(np.random.default_rng(n), QUESTION_LENGTH + 1, n % 3, 3)
    for n in range(BATCH_SIZE)
]
BACKBONES = {
    "gpt2": create_small_backbone(heads=4, width=32, mlp_width=64, vocabulary=320),
    "llama": create_small_backbone(
        **LLAMA | {"heads": 8, "key_heads": 4, "width": 32, "mlp_width": 64, "vocabulary": 320}
    ),
}
LOOPED = create_small_backbone(width=32, vocabulary=320, loops=3, min_loops=1, loop_norm=True)
MESHES = ("data=8", "fsdp=8", "data=2,tensor=4", "data=2,fsdp=2,tensor=2")


def make_train_step(model):
    step = TrainStep(
        model, make_optimizer(PAPER), Partition.from_max_rows(BATCH_SIZE, BATCH_SIZE), seed=0
    )
    return step, compute_rows_shape(ROWS, step.partition)


class TrainingResult(NamedTuple):
    losses: list[float]
    state_fraction: float  # The fraction of the training state's bytes that is on one device.
    program: str  # The HLO text of the compiled train step.


@functools.cache
def train_on_mesh(family, mesh):
    """Trains the model of `family` for three updates on `mesh`."""
    architecture, params, _ = (BACKBONES | {"looped": LOOPED})[family]
    with jax.set_mesh(devices.make_mesh(mesh)):
        step, shape = make_train_step(Transformer(architecture))
        state, losses = step.initialize_state(params), []
        for update in range(3):
            state, metrics = step(state, step.make_batch(ROWS, shape), update, 1e-3)
            losses.append(float(metrics.loss))
        leaves = jax.tree.leaves(state)
        bytes_per_device = sum(x.addressable_shards[0].data.nbytes for x in leaves)
        assert bytes_per_device == sharding.count_bytes_per_device(step.state_shapes)
    state_fraction = bytes_per_device / sum(x.nbytes for x in leaves)
    return TrainingResult(losses, state_fraction, step.compile(shape).as_text())


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("family", BACKBONES)
def test_losses_on_every_mesh_match_a_single_device(family, mesh):
    expected = train_on_mesh(family, "data=1").losses
    assert train_on_mesh(family, mesh).losses == pytest.approx(expected, abs=1e-5)


def test_losses_of_looped_and_scanned_layers_on_a_mesh_match_a_single_device(monkeypatch):
    monkeypatch.setattr(layer_stack, "MAX_UNROLLED_LAYERS", 1)
    expected = train_on_mesh("looped", "data=1").losses
    assert train_on_mesh("looped", MESHES[-1]).losses == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("method", ["codi", "pccot", "sim_cot"])
def test_sharded_loss_terms_and_gradient_of_a_lora_method_match_a_single_device(method):
    backbone = lora.add_adapters(
        create_small_backbone(layers=1, vocabulary=320), 4, 8.0, 0.0, seed=0
    )
    rows, thinker = make_stage_rows(
        backbone, EXAMPLES["train"][:7], -1, method=method, chain_thoughts=2
    )
    params = thinker.initial_params(backbone.architecture, backbone.params, jax.random.key(0))
    gradients = []
    for mesh in ("data=1", "data=2,fsdp=2,tensor=2"):
        with devices.use_mesh(mesh):
            gradient = compute_gradient(
                Transformer(backbone.architecture), jax.device_get(params), rows, thinker
            )
        gradients.append(np.concatenate([np.ravel(x) for x in jax.tree.leaves(gradient)]))
    np.testing.assert_allclose(*gradients, atol=1e-5)


@pytest.mark.parametrize("all_stages", [False, True], ids=["one pass", "branches"])
def test_fused_attention_on_a_mesh_matches_plain_attention_on_one_device(all_stages, mocked_cudnn):
    backbone = create_small_backbone(vocabulary=320)
    rows, thinker = make_stage_rows(
        backbone, EXAMPLES["train"][:7], 0, all_stages=all_stages, max_stage=2
    )
    fused, gradients = Backend(kernels.attend_with_cudnn, kernels.attend_masked_with_cudnn), []
    for mesh, backend in ("data=1", Backend()), ("data=2,fsdp=2,tensor=2", fused):
        with devices.use_mesh(mesh):
            model = Transformer(backbone.architecture, backend=backend)
            gradient = compute_gradient(model, backbone.params, rows, thinker)
        gradients.append(np.concatenate([np.ravel(x) for x in jax.tree.leaves(gradient)]))
    np.testing.assert_allclose(*gradients, atol=1e-5)


def test_the_gradient_with_a_sharded_paged_cache_matches_an_unpaged_single_device(monkeypatch):
    architecture, params, _ = create_small_backbone(layers=1, context=128, vocabulary=320)
    lengths = (120, *range(1, 32))
    rows = [make_random_row(np.random.default_rng(n), n, 2, 3) for n in lengths]
    paged_layers, paged_class, gradients = [], paged_cache.PagedKeyValue, []
    monkeypatch.setattr(
        paged_cache, "PagedKeyValue", lambda *parts: paged_layers.append(1) or paged_class(*parts)
    )
    for mesh, max_kept_fraction in (
        ("data=1", 0),
        ("data=2,fsdp=2,tensor=2", paged_cache.MAX_PAGED_FRACTION),
    ):
        monkeypatch.setattr(paged_cache, "MAX_PAGED_FRACTION", max_kept_fraction)
        with devices.use_mesh(mesh):
            gradient = compute_gradient(Transformer(architecture), params, rows)
        assert bool(paged_layers) == bool(max_kept_fraction)
        gradients.append(np.concatenate([np.ravel(x) for x in jax.tree.leaves(gradient)]))
    np.testing.assert_allclose(*gradients, atol=1e-5)


@pytest.mark.parametrize("family", BACKBONES)
def test_fsdp_puts_an_eighth_of_the_state_on_each_device(family):
    assert train_on_mesh(family, "data=8").state_fraction == 1
    assert train_on_mesh(family, "fsdp=8").state_fraction == pytest.approx(1 / 8, rel=0.01)


def find_float32_shapes(program):
    """Returns the set of shapes of the float32 arrays in the HLO text `program`."""
    matches = re.findall(r"\bf32\[([\d,]+)\]", program)
    return {tuple(map(int, sizes.split(","))) for sizes in matches}


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("family", BACKBONES)
def test_each_device_holds_only_its_own_batch_rows_and_cache_heads(family, mesh):
    architecture, program = BACKBONES[family].architecture, train_on_mesh(family, mesh).program
    with jax.set_mesh(devices.make_mesh(mesh)):
        batch_shards, head_shards = sharding.count_shards("batch"), sharding.count_shards("inner")
    rows, key_heads = BATCH_SIZE // batch_shards, architecture.key_heads or architecture.heads

    def find_largest_arrays(program):
        """Returns the largest size of an array with a batch axis, and a cache's (rows, heads)."""
        cache_shapes = [
            shape
            for shape in find_float32_shapes(program)
            if len(shape) == 4 and shape[2:] == (QUESTION_LENGTH, architecture.head_size)
        ]
        sizes = [math.prod(shape) for shape in find_float32_shapes(program)]
        return max(size for size in sizes if size % 7 == 0), max(cache_shapes)[:2]

    size, cache_shape = find_largest_arrays(program)
    unsharded_size, _ = find_largest_arrays(train_on_mesh(family, "data=1").program)
    assert size <= unsharded_size / batch_shards
    assert cache_shape == (rows, architecture.heads // head_shards)
    key_shape = (rows, key_heads // head_shards, QUESTION_LENGTH, architecture.head_size)
    assert key_shape in find_float32_shapes(program)
    # Only weights are all-gathered, except that the tensor axis may gather the features of a batch
    # shard's own tokens. A cache is never all-gathered.
    for line in re.findall(r"= (.*?) all-gather(?:-start)?\(", program):
        for shape in find_float32_shapes(line):
            has_batch_axis = math.prod(shape) % 7 == 0
            is_in_one_shard = head_shards > 1 and shape[0] in (1, rows, rows * QUESTION_LENGTH)
            assert not has_batch_axis or is_in_one_shard, line
            assert not (len(shape) == 4 and QUESTION_LENGTH in shape), line


@pytest.mark.parametrize("family", BACKBONES)
def test_the_sharded_step_lowers_for_a_tpu_with_splash_attention(family):
    architecture = dataclasses.replace(BACKBONES[family].architecture, width=512)
    with jax.set_mesh(devices.make_mesh("data=2,fsdp=2,tensor=2")):
        step, shape = make_train_step(
            Transformer(architecture, "bfloat16", Backend(kernels.attend_with_splash), remat=True)
        )
        text = step.trace(shape).lower(lowering_platforms=("tpu",)).as_text()
    assert "tpu_custom_call" in text
    assert "num_partitions = 8" in text


def test_weights_are_read_shard_by_shard(tmp_path, monkeypatch):
    saved, read_fractions, original_getitem = (
        BACKBONES["llama"],
        [],
        pretrained.LazyTensor.__getitem__,
    )

    def record_read(self, index):
        read_fractions.append((part := original_getitem(self, index)).size / math.prod(self.shape))
        return part

    loaded = load_backbone(str(save_checkpoint(tmp_path, saved)))
    monkeypatch.setattr(pretrained.LazyTensor, "__getitem__", record_read)
    with jax.set_mesh(devices.make_mesh("fsdp=8")):
        sharded_params = sharding.shard_params(loaded.params)
    assert set(read_fractions) == {1 / 8}
    jax.tree.map(np.testing.assert_array_equal, sharded_params, saved.params)


@pytest.mark.parametrize(("budget_multiple", "expected"), [(3, {"data": 8}), (1, {"fsdp": 8})])
def test_by_default_a_state_is_sharded_only_if_it_is_large(monkeypatch, budget_multiple, expected):
    architecture = BACKBONES["gpt2"].architecture
    with devices.use_mesh():
        budget = budget_multiple * memory.estimate_state_bytes(architecture)
        monkeypatch.setattr(devices, "get_memory_budget", lambda: budget)
        with devices.shard_if_large(memory.estimate_state_bytes(architecture), None):
            assert devices.get_mesh_sizes() == expected
