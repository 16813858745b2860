"""The real lm-evaluation-harness scores a run on local tasks."""

import json
import subprocess
import sys

import numpy as np
import pytest
from helpers import EXAMPLES, QUICK, ReferenceModel, read_code_blocks, read_lines, train_quickly
from scipy.special import log_softmax

import coconut_jax
from coconut_jax import CoconutError
from coconut_jax.model.weights.backbone import Backbone

lm_eval = pytest.importorskip("lm_eval")

import datasets  # noqa: E402
from lm_eval.api.instance import Instance  # noqa: E402
from lm_eval.tasks import TaskManager  # noqa: E402

from coconut_jax.tools.harness import HarnessModel  # noqa: E402

QUESTIONS = [example.question for example in EXAMPLES["test"]]
CHOICES = sorted({example.answer for example in EXAMPLES["train"]})
RECORDS = [{"question": x.question, "answer": x.answer} for x in EXAMPLES["test"]]
GENERATION_TASK = {
    "task": "generation",
    "test_split": "test",
    "output_type": "generate_until",
    "doc_to_text": "question",
    "doc_to_target": "answer",
    "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
}
CHOICE_TASK = GENERATION_TASK | {
    "task": "choice",
    "output_type": "multiple_choice",
    "doc_to_choice": CHOICES,
    "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
}


@pytest.fixture(scope="module")
def model(finished):
    return HarnessModel(finished["workdir"])


def create_requests(kind, arguments):
    return [Instance(kind, {}, x, 0) for x in arguments]


def assert_harness_agrees_with_eval(workdir, **model_arguments):
    def load_dataset(**_):
        return {"test": datasets.Dataset.from_list(RECORDS)}

    results = lm_eval.simple_evaluate(
        "coconut_jax",
        {"workdir": str(workdir), **model_arguments},
        [task | {"custom_dataset": load_dataset} for task in (GENERATION_TASK, CHOICE_TASK)],
        task_manager=TaskManager(include_defaults=False),
        bootstrap_iters=0,
    )
    expected = coconut_jax.evaluate(workdir, **model_arguments)
    answers = [prediction["answer"] for prediction in read_lines(expected["predictions"])]
    assert [x["filtered_resps"][0] for x in results["samples"]["generation"]] == answers
    assert results["results"]["generation"]["exact_match,none"] == expected["accuracy"] > 0
    for sample, answer in zip(results["samples"]["choice"], answers, strict=True):
        assert [x[1] for x in sample["filtered_resps"]] == [x == answer for x in CHOICES]
    assert results["results"]["choice"]["acc,none"] == expected["accuracy"]


def test_harness_agrees_with_eval(finished):
    assert_harness_agrees_with_eval(finished["workdir"])


@pytest.mark.release
@pytest.mark.parametrize("method", ["cot", "codi", "icot_si", "gaussian"])
def test_harness_agrees_with_eval_on_other_methods(dataset, checkpoint, tmp_path, gaussian, method):
    train_quickly(dataset, checkpoint, tmp_path, method=method, min_epoch_size=200)
    assert_harness_agrees_with_eval(tmp_path)


@pytest.mark.release
def test_harness_agrees_with_eval_at_another_loop_count(dataset, checkpoint, tmp_path):
    train_quickly(dataset, checkpoint, tmp_path, method="no_cot", loops=3, min_epoch_size=200)
    assert_harness_agrees_with_eval(tmp_path, loops=2)


def test_log_likelihood_is_that_of_the_answer_after_the_thoughts(finished, model):
    run, question = coconut_jax.load(finished["workdir"]), QUESTIONS[0]
    tokenizer = run.tokenizer
    reference = ReferenceModel(Backbone(run.config.architecture, run.params, tokenizer))
    prompt, mark, reply = tokenizer.encode([f"{question}\n", "###", "### odd or even"])
    inputs = [*reference.table[[*prompt, tokenizer.start]], *run.thoughts([question])[0]]
    hidden = reference.hidden(np.array([*inputs, *reference.table[[tokenizer.end, *reply[:-1]]]]))
    log_probs = log_softmax(hidden[-len(reply) :] @ reference.table.T, -1)
    expected = log_probs[range(len(reply)), reply][len(mark) :].sum()
    arguments = [(QUESTIONS[1], " odd"), (question, " odd or even")]
    _, result = model.loglikelihood(create_requests("loglikelihood", arguments))
    assert result == (pytest.approx(expected, abs=1e-4), False)


def test_generation_options_apply_to_each_request(finished):
    (reply,) = coconut_jax.load(finished["workdir"]).ask(QUESTIONS[:1])
    options = [{}, {"until": ["absent", reply.answer]}]
    requests = create_requests("generate_until", [(QUESTIONS[0], x) for x in options])
    texts = HarnessModel(finished["workdir"], output="text").generate_until(requests)
    assert texts == [reply.text, reply.text.removesuffix(reply.answer)]


def test_unsupported_requests_are_refused(finished, model):
    with pytest.raises(CoconutError, match="do_sample=False"):
        model.generate_until(create_requests("generate_until", [("Odd?", {"temperature": 1})]))
    with pytest.raises(CoconutError, match="nothing is truncated"):
        model.loglikelihood(create_requests("loglikelihood", [(QUESTIONS[0], " odd" * 999)]))
    with pytest.raises(CoconutError, match="no perplexity"):
        model.loglikelihood_rolling([])
    with pytest.raises(CoconutError, match=r"'thought'.*thoughts, loops"):
        HarnessModel(finished["workdir"], thought=2)
    with pytest.raises(CoconutError, match="has no loops"):
        HarnessModel(finished["workdir"], loops=2)


@pytest.mark.release
def test_command_line_scores_a_registered_method(dataset, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (tmp_path / "gaussian.py").write_text(read_code_blocks("docs/your-method.md")[0])
    (tmp_path / "test.json").write_text(json.dumps(RECORDS))
    files = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "test.json"}}}
    (tmp_path / "task.yaml").write_text(json.dumps(GENERATION_TASK | files))
    flags = {"method": "gaussian", "method_file": "gaussian.py", "dataset": dataset}
    flags |= QUICK | {"model": checkpoint, "workdir": "run"}
    train = ["coconut_jax", "train", *(f"--{name}={value}" for name, value in flags.items())]
    score = ["coconut_jax.tools.harness", "run", "--model=coconut_jax", "--tasks=task.yaml"]
    score += ["--model_args=workdir=run,method_file=gaussian.py", "--output_path=scores"]
    for command in (train, score):
        subprocess.run([sys.executable, "-m", *command], check=True)
    (scores,) = (json.loads(x.read_text()) for x in tmp_path.glob("scores/**/results*.json"))
    expected = json.loads((tmp_path / "run/results.json").read_text())["accuracy"]
    assert scores["results"]["generation"]["exact_match,none"] == expected > 0
