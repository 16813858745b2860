import functools

import jax
import numpy as np
import pytest

from coconut_jax.model.attention import KeyValue, attend
from coconut_jax.model.dropout import Dropout, hash_index
from coconut_jax.model.ops import kernels, layer_ops
from coconut_jax.model.ops.kernel_check import attend_branched, attend_causally, find_kernel_error

INPUTS = np.random.default_rng(0).normal(size=(3, 2, 2, 37, 64)).astype(np.float32)
POSITIONS = np.tile(np.arange(37), (2, 1))
SPLASH = functools.partial(kernels.attend_with_splash, interpret=True)


@pytest.mark.parametrize(
    ("case", "kernel"),
    [
        (attend_causally, SPLASH),
        (attend_causally, kernels.attend_with_cudnn),
        (attend_branched, kernels.attend_masked_with_cudnn),
    ],
    ids=["splash, interpreted", "cudnn", "cudnn with a mask"],
)
def test_a_kernel_equals_plain_attention(case, kernel, mesh, mocked_cudnn):
    inputs = np.random.default_rng(0).normal(size=(3, 4, 2, 137, 64)).astype(np.float32)

    @functools.partial(jax.jit, static_argnums=0)
    def compute_output_and_gradients(kernel):
        output, backward = jax.vjp(functools.partial(case, kernel), *inputs)
        return [output, *backward(inputs[0, :, :, : output.shape[2]])]

    results = map(compute_output_and_gradients, (kernel, None))
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_attention_in_blocks_equals_plain_attention_with_dropout_on(monkeypatch):
    monkeypatch.setattr(layer_ops, "MIN_QUERY_BLOCK_SIZE", 8)
    query, key_value = INPUTS[0], KeyValue(*INPUTS[1:])
    seeds = np.arange(148, dtype=np.uint32).reshape(2, 2, 37)
    dropout = Dropout(0.3, seeds, hash_index(POSITIONS[:, None, None]))
    actual = layer_ops._attend_in_blocks(query, key_value, POSITIONS, dropout)
    np.testing.assert_allclose(actual, attend(query, key_value, POSITIONS, (), dropout), atol=1e-5)
    assert not np.allclose(actual, attend(query, key_value, POSITIONS), atol=0.1)


@pytest.mark.parametrize(("length", "expected"), [(37, 128), (360, 384), (584, 384), (1000, 512)])
def test_tpu_blocks_are_large_and_add_little_padding(length, expected):
    assert kernels.choose_tpu_block_size(length) == expected


def test_the_check_passes_a_correct_kernel_and_fails_a_wrong_gradient():
    assert find_kernel_error(attend_causally, SPLASH, 64) is None

    def drop_key_gradient(query, key, value, lengths):
        return SPLASH(query, jax.lax.stop_gradient(key), value, lengths)

    assert find_kernel_error(attend_causally, drop_key_gradient, 64) == "its relative error is 1"


def test_the_check_fails_a_kernel_that_misreads_the_lengths_or_the_mask(mocked_cudnn):
    def reverse_lengths(query, key, value, lengths):
        return kernels.attend_with_cudnn(query, key, value, lengths[::-1])

    def ignore_mask(query, key, value, mask):
        return kernels.attend_masked_with_cudnn(query, key, value, mask | True)

    assert "relative error" in find_kernel_error(attend_causally, reverse_lengths, 64)
    assert "relative error" in find_kernel_error(attend_branched, ignore_mask, 64)
