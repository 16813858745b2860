import itertools

import numpy as np
import pytest
from helpers import EXAMPLES
from hypothesis import given
from hypothesis import strategies as st

from coconut_jax.methods.backwards import BackwardsLayout
from coconut_jax.methods.catalog import BUILT_IN_METHODS
from coconut_jax.methods.colar import RandomCompressionStage
from coconut_jax.methods.icot_kd import StudentLayout
from coconut_jax.methods.icot_si import RemovalStage, SeparatedLayout
from coconut_jax.tokens.batching import (
    Partition,
    Shape,
    Sizes,
    compute_rows_shape,
    make_micro_batches,
)
from coconut_jax.tokens.corpus import Corpus
from coconut_jax.tokens.layout import Encoded, Layout
from coconut_jax.training.epochs import EpochLoader
from coconut_jax.training.presets import resolve_settings

TOKEN_LISTS = st.lists(st.integers(0, 99), min_size=1, max_size=4)
ENCODED_EXAMPLES = st.builds(Encoded, TOKEN_LISTS, st.lists(TOKEN_LISTS, max_size=4), TOKEN_LISTS)
SMALL_INTEGERS, BOOLEANS = st.integers(0, 5), st.booleans()
LAYOUTS = st.one_of(
    *(
        st.builds(layout_class, SMALL_INTEGERS, SMALL_INTEGERS, BOOLEANS)
        for layout_class in (Layout, BackwardsLayout)
    ),
    st.builds(SeparatedLayout, SMALL_INTEGERS),
    st.builds(StudentLayout, separated=BOOLEANS),
)


@pytest.fixture
def make_loader(backbone):
    corpus = Corpus.from_examples(backbone.tokenizer, EXAMPLES["train"])
    defaults = {
        "batch_size": 8,
        "stage_mixing": 0.5,
        "max_stage": 2,
        "epochs_per_stage": 2,
        "epochs": 8,
    }
    return lambda **overrides: EpochLoader.create(
        corpus, resolve_settings("paper", **defaults | overrides)
    )


@given(
    examples=st.lists(ENCODED_EXAMPLES, min_size=1, max_size=6), layouts=st.tuples(LAYOUTS, LAYOUTS)
)
def test_corpus_round_trips_its_examples_and_computes_their_sizes(backbone, examples, layouts):
    corpus, levels = Corpus.from_encoded(backbone.tokenizer, examples), np.arange(len(examples)) % 2
    assert [corpus[i] for i in range(len(corpus))] == examples
    rows = [layouts[i % 2].build_row(backbone.tokenizer, e) for i, e in enumerate(examples)]
    sizes = corpus.compute_sizes(lambda level, steps: layouts[level], levels)
    np.testing.assert_equal(sizes, Sizes.from_rows(rows))
    assert corpus.compute_context_lengths(lambda level, steps: layouts[level], levels).tolist() == [
        max([row.length, *map(len, row.views.values())]) for row in rows
    ]


@pytest.mark.parametrize(
    ("min_epoch_size", "batch_sizes"), [(0, [8, 8, 6]), (30, [8, 8, 8, 8, 8, 4])]
)
def test_epoch_contains_every_example_equally_often(make_loader, min_epoch_size, batch_sizes):
    loader = make_loader(min_epoch_size=min_epoch_size)
    batches = list(loader.iterate_batches(0, 1))
    assert [len(batch) for batch in batches] == batch_sizes
    questions = [row.prompt[:-1] for batch in batches for row in batch]
    assert sorted(questions) == sorted(
        [loader.corpus[i].question for i in range(22)] * loader.pass_count
    )


def test_balanced_batches_are_random_and_have_nearly_equal_token_counts(backbone):
    lengths = np.random.default_rng(0).integers(10, 100, 1000)
    examples = (Encoded([1] * length, [], [2]) for length in lengths)
    corpus = Corpus.from_encoded(backbone.tokenizer, examples)

    def sample_batches(epoch, balance_batches):
        settings = resolve_settings("paper", batch_size=16, balance_batches=balance_batches)
        return EpochLoader.create(corpus, settings).get_example_order(epoch, 0)[:-1]

    balanced, uniform = (lengths[sample_batches(0, flag)].sum(1) for flag in (True, False))
    assert balanced.max() < 1.03 * balanced.mean() < 1.15 * uniform.mean() < uniform.max()
    first, second = (map(set, sample_batches(epoch, True)) for epoch in (0, 1))
    assert max(len(a & b) for a, b in itertools.product(first, second)) <= 5


def test_order_and_stage_mixing_are_determined_by_the_seed_and_the_epoch(make_loader):
    first, repeated, next_epoch, other_seed = (
        list(make_loader(seed=seed).iterate_batches(epoch, 1))
        for seed, epoch in [(0, 0), (0, 0), (0, 1), (1, 0)]
    )
    assert first == repeated
    assert next_epoch != first != other_seed


SHORTENING_STAGES = RemovalStage, RandomCompressionStage  # Their `vary` shortens some rows.


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("method", BUILT_IN_METHODS)
def test_stage_shape_is_the_smallest_that_fits_every_batch_without_truncation(
    make_loader, method, backwards
):
    loader, partition = make_loader(method=method, backwards=backwards), Partition(2, 2, 2)

    def list_batches(stage):
        return [
            rows
            for e in loader.curriculum.get_epoch_range(stage)
            for rows in loader.iterate_batches(e, stage)
        ]

    for stage, stage_definition in enumerate(loader.curriculum.stages):
        shape = loader.compute_shape(stage, partition)
        updates = list_batches(stage)
        same_shape_batches = (
            rows
            for s in loader.curriculum.list_stages_with_same_shape(stage)
            for rows in list_batches(s)
        )
        smallest_shape = Shape.from_union(
            compute_rows_shape(rows, partition) for rows in same_shape_batches
        )
        assert shape == smallest_shape or isinstance(stage_definition, SHORTENING_STAGES)
        for rows in updates:
            batches = make_micro_batches(rows, shape, partition)
            assert (batches.scored_indices >= 0).sum() == sum(len(row.target) for row in rows)
            for name, view in batches.views.items():
                assert view.length.sum() == sum(len(row.views.get(name, ())) for row in rows)
                assert view.length.max() <= view.tokens.shape[-1]
            assert (batches.prompt.packed_indices >= 0).sum() == sum(
                len(row.prompt) - 1 for row in rows
            )


def test_icot_si_removes_tokens_from_the_left_within_an_epoch(make_loader, backbone):
    loader = make_loader(method="icot_si", removal_rate=3)
    texts = [
        backbone.tokenizer.decode(max((row.target for row in rows), key=len)).split("\n")[0]
        for epoch in (0, 1)
        for rows in loader.iterate_batches(epoch, 0)
    ]
    assert texts == ["Halve it.", "it.", ".", "See what is left.", "what is left.", "is left."]


@pytest.mark.parametrize(("stage_mixing", "shape_count"), [(0.5, 1), (0, 3)])
def test_stages_share_one_shape_only_with_stage_mixing(make_loader, stage_mixing, shape_count):
    loader = make_loader(stage_mixing=stage_mixing)
    assert (
        len({loader.compute_shape(stage, Partition(1, 1, 8)) for stage in range(3)}) == shape_count
    )
