"""Resampling of prosqa_mixed, whose graphs get new question texts in each epoch."""

import pytest

from coconut_jax import CoconutError
from coconut_jax.data.tasks import prosqa, prosqa_mixed
from coconut_jax.run.flags import RunFlags
from coconut_jax.run.plan import Plan
from coconut_jax.run.run_data import RunData
from coconut_jax.tokens.batching import make_micro_batches
from coconut_jax.training.presets import resolve_settings
from coconut_jax.training.stage_compiler import StageCompiler

pytestmark = pytest.mark.usefixtures("mesh")
SPLITS = prosqa.generate(prosqa_mixed.sample_problem, {"train": 12, "validation": 2, "test": 2})
FLAGS = {
    "method": "coconut_supervised",
    "min_epoch_size": 24,
    "batch_size": 8,
    "epochs": 6,
    "max_stage": 6,
}


def make_plan(**overrides):
    flags = RunFlags.create("prosqa_mixed", "small", FLAGS | {"easy_epochs": 4} | overrides)
    return Plan(flags, RunData.from_splits(SPLITS))


def list_questions(loader, epoch, skip=0):
    return [tuple(row.prompt) for rows in loader.iterate_batches(epoch, 0, skip) for row in rows]


def test_resampled_questions_never_repeat_and_are_reproduced_on_resume():
    loader = make_plan().loader
    seen = [question for epoch in range(6) for question in list_questions(loader, epoch)]
    assert len(set(seen)) == len(seen) == 6 * 24
    assert list_questions(make_plan().loader, 5, skip=1) == seen[-16:]
    assert not set(list_questions(make_plan(seed=1).loader, 5)) & set(seen)


@pytest.mark.parametrize("method", ["coconut_supervised", "coconut"])
def test_easy_epochs_have_smaller_shapes_and_every_batch_fits_its_shape(method):
    plan = make_plan(method=method, epochs=8)
    compiler, question_lengths = StageCompiler(plan.loader, plan.config.architecture), set()
    for stage in range(plan.config.curriculum.last_stage + 1):
        step = compiler.get_train_step(stage)
        for epoch in plan.config.curriculum.get_epoch_range(stage):
            shape = compiler.get_shape(stage, step, epoch)
            question_lengths.add(shape.question)
            for rows in plan.loader.iterate_batches(epoch, stage):
                assert make_micro_batches(rows, shape, step.partition).shape == shape
    assert len(question_lengths) == 3
    assert compiler.get_shape(stage, step).question == max(question_lengths)


def test_run_must_have_at_least_one_epoch_of_full_size_graphs():
    with pytest.raises(CoconutError, match="before any full-size graph"):
        _ = make_plan(epochs=4).loader
    assert resolve_settings("small", "prosqa_mixed", [6], epochs=4).easy_epochs == 2
