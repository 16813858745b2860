"""Evaluates a prompting method, and caches its model calls in a directory."""

import contextlib
import functools
import json
import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from etils import epath

from coconut_jax.data.example import Example
from coconut_jax.data.memory import AnyDataset, to_dataset
from coconut_jax.data.options import DataOptions
from coconut_jax.data.shortcuts import find_shortcuts
from coconut_jax.data.sources import Source, is_generated, open_source
from coconut_jax.inference.intervals import compute_accuracy
from coconut_jax.inference.reasoner import Summary, group_by_step_count
from coconut_jax.inference.sampling import MAX_SAMPLES
from coconut_jax.inference.scoring import choose_scorer
from coconut_jax.model import factory
from coconut_jax.model.weights import configs, pretrained
from coconut_jax.model.weights.backbone import load_backbone
from coconut_jax.run.directory import format_json_lines
from coconut_jax.run.trained_on import TrainingHashes
from coconut_jax.runtime import devices, storage
from coconut_jax.runtime.errors import CoconutError, MissingSplitError, look_up
from coconut_jax.runtime.flags import MAX_SEED, Range
from coconut_jax.runtime.public import public_api
from coconut_jax.thinking.soft import MAX_SOFT_TOKENS
from coconut_jax.tools.prompting.call_cache import CallCache
from coconut_jax.tools.prompting.calls import (
    MAX_NEW_TOKENS,
    Completion,
    SoftThinking,
    run_dialogues,
)
from coconut_jax.tools.prompting.exemplars import EXEMPLARS
from coconut_jax.tools.prompting.generator import TextGenerator
from coconut_jax.tools.prompting.methods import PROMPTING_METHODS, PromptingTask, is_answer_call
from coconut_jax.training.presets import get_preset

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SHOT_COUNT = 8  # The number of training examples in a few-shot prompt.
DEFAULT_SAMPLE_COUNT = 40  # For self_consistency.
MAX_THINKING_TOKENS = 4096  # The default token limit of a reply that begins with <think>.


class PromptResults(Summary):
    """The result of `prompt`. The token and call counts are means over the questions."""

    method: str
    model: str
    dataset: str
    title: str
    generated: bool
    split: str
    device: str
    calls: float  # Each sample counts as one call.
    answer_calls: float  # Those of `calls` that ask for the answer to an earlier reply.
    prompt_tokens: float
    too_long: int  # The number of questions that exceed the context length. They count as wrong.
    left_out: int  # The number of questions that `exclude` removed.
    majority: float  # The guessing baseline: the most frequent answer, or a random option.
    shortcut: float | None
    notes: list[str]
    workdir: str


@public_api
def prompt(
    dataset: AnyDataset,
    *,
    method: str,
    model: str = DEFAULT_MODEL,
    split: str | None = None,
    eval_examples: Annotated[int | None, Range(1)] = None,
    samples: Annotated[int | None, Range(1, MAX_SAMPLES)] = None,
    max_new_tokens: Annotated[int | None, Range(1, 32_768)] = None,
    enable_thinking: bool = False,
    soft_tokens: Annotated[int | None, Range(1, MAX_SOFT_TOKENS)] = None,
    cold_stop: Annotated[int | None, Range(0, 32_768)] = None,
    gumbel_temperature: Annotated[float | None, Range(0.001, 1000)] = None,
    seed: Annotated[int, Range(0, MAX_SEED)] = 0,
    preset: str = "paper",
    workdir: storage.PathLike | None = None,
    exclude: TrainingHashes | None = None,
    **options: Any,
) -> PromptResults:
    """Evaluates a pretrained model with a prompting method.

    Model calls are cached in `workdir`, so running it again makes only the missing calls.

    Args:
        dataset: As for `train`.
        method: direct, zero_shot_cot, few_shot_cot, self_consistency, self_ask, least_to_most, pal,
            tree_of_thoughts, self_refine or soft_thinking. See docs/prompting.md.
        model: A Hugging Face model name or a local directory.
        split: "train", "validation" or "test". By default, "test", or all of a single file.
        eval_examples: Scores only this many questions.
        samples: The samples in a vote. By default, 40 for self_consistency, and 1 for soft_thinking
            with `gumbel_temperature`.
        max_new_tokens: The token limit of a full reply. By default, 192, or 4,096 with
            `enable_thinking`.
        enable_thinking: Sets the `enable_thinking` option of a chat template such as Qwen3's.
        soft_tokens: soft_thinking: the most tokens in a thought. By default, 10.
        cold_stop: soft_thinking: the low-entropy thoughts before it stops. By default, 256.
        gumbel_temperature: soft_thinking: adds Gumbel noise, such as at 0.5.
        seed: Seeds the samples.
        preset: "tiny" selects the toy version of a generated data set.
        workdir: The directory for the calls and predictions. By default, one under runs/.
        exclude: The questions to exclude. `table` passes those that its runs trained on.
        options: The data flags.

    Example:
        print(coconut_jax.prompt("multiarith", method="pal", eval_examples=20)["accuracy"])
    """
    create_dialogue = look_up("prompting method", method, PROMPTING_METHODS)
    toy_data = get_preset(preset).toy_data
    max_new_tokens = max_new_tokens or (MAX_THINKING_TOKENS if enable_thinking else MAX_NEW_TOKENS)
    soft_thinking = _create_soft_thinking(method, soft_tokens, cold_stop, gumbel_temperature)
    if samples and method != "self_consistency" and not gumbel_temperature:
        raise CoconutError(f"--samples would have no effect on {method}. Remove the flag.")
    source = open_source(to_dataset(dataset), toy_data, DataOptions.from_flags(options))
    split = split or ("all" if source.unsplit_examples else "test")
    available = (split == "all" and source.unsplit_examples) or source.read_split(split)
    unseen = exclude.filter_unseen(available) if exclude else available
    examples, scorer = unseen[:eval_examples], choose_scorer(source.name, is_trained=False)
    shots, notes = _select_shots(source, split, examples, method)
    samples = samples or (1 if soft_thinking else DEFAULT_SAMPLE_COUNT)
    tasks = [
        PromptingTask(
            example, scorer, shots, samples, max_new_tokens, soft_thinking, enable_thinking
        )
        for example in examples
    ]

    output_directory = storage.resolve_path(
        workdir or Path("runs", make_directory_name(source.name, method, model, seed))
    )
    model_directory = pretrained.locate_model(model)

    @functools.cache  # The weights are loaded only if a call is missing from the cache.
    def load_generator() -> TextGenerator:
        end_tokens = configs.read_end_tokens(model_directory)
        return TextGenerator(load_backbone(model), dtype, seed, end_tokens, enable_thinking)

    with devices.use_mesh(), _lock_directory(output_directory, {"model": model, "seed": seed}):
        dtype = factory.choose_dtype()
        model_key = f"{pretrained.compute_digest(model_directory)} {dtype} {seed} {enable_thinking}"
        call_cache = CallCache(
            output_directory / "calls.jsonl", lambda calls: load_generator()(calls), model_key
        )
        with contextlib.closing(call_cache):
            outcomes = run_dialogues(
                [create_dialogue(task, task.example.question) for task in tasks], call_cache
            )
        predictions = [
            scorer.grade_answer(answer, example)
            | {"answer": answer, "texts": [completion.texts for completion in completions]}
            for example, (answer, _, completions) in zip(examples, outcomes, strict=True)
        ]
        storage.write_atomically(
            output_directory / "predictions.jsonl", format_json_lines(predictions)
        )
        device = devices.get_machine().kind

    def compute_mean(get_value: Any) -> float:
        """Sums `get_value` over each question's completions, and averages over the questions."""
        return statistics.fmean(sum(map(get_value, completions)) for *_, completions in outcomes)

    def is_truncated(completion: Completion) -> bool:
        return completion.new_tokens == max_new_tokens * len(completion.texts) > 0

    if too_long_count := sum(not completions[-1].texts for *_, completions in outcomes):
        notes.append(
            f"{too_long_count:,} question(s) exceed the model's context length, and count as wrong."
        )
    if truncated_count := sum(any(map(is_truncated, completions)) for *_, completions in outcomes):
        notes.append(f"{truncated_count:,} question(s) have a reply that reached --max_new_tokens.")
    return PromptResults(
        method=method,
        model=model,
        dataset=source.name,
        title=source.title,
        generated=is_generated(source.name),
        split=split,
        device=device,
        **compute_accuracy([bool(prediction["correct"]) for prediction in predictions]),
        accuracy_by_steps={
            steps: group["accuracy"] for steps, group in group_by_step_count(predictions).items()
        },
        thoughts=0,
        new_tokens=compute_mean(lambda completion: completion.new_tokens),
        prompt_tokens=compute_mean(lambda completion: completion.prompt_tokens),
        calls=compute_mean(lambda completion: len(completion.texts)),
        answer_calls=statistics.fmean(sum(map(is_answer_call, calls)) for _, calls, _ in outcomes),
        seconds_per_question=compute_mean(lambda completion: completion.seconds),
        too_long=too_long_count,
        majority=scorer.compute_baseline(examples),
        left_out=len(available) - len(unseen),
        scoring=scorer.name,
        shortcut=audit["accuracy"] if (audit := find_shortcuts(examples)) else None,
        notes=notes,
        workdir=str(output_directory),
    )


def _create_soft_thinking(
    method: str, soft_tokens: int | None, cold_stop: int | None, gumbel_temperature: float | None
) -> SoftThinking | None:
    values = zip(SoftThinking._fields, (soft_tokens, cold_stop, gumbel_temperature), strict=True)
    explicit_values: dict[str, Any] = {name: value for name, value in values if value is not None}
    if method == "soft_thinking":
        return SoftThinking(**explicit_values)
    if explicit_values:
        raise CoconutError(
            "--soft_tokens, --cold_stop and --gumbel_temperature are only for soft_thinking."
        )
    return None


def make_directory_name(dataset: str, method: str, model: str, seed: int) -> str:
    return re.sub(
        r"[^\w.-]", "_", f"{Path(dataset).resolve().stem}-{method}-{Path(model).name}-seed{seed}"
    )


def _select_shots(
    source: Source, split: str, scored_examples: Sequence[Example], method: str
) -> tuple[list[Example], list[str]]:
    """Returns the few-shot examples for `method`, and notes for the user on their source.

    They are the first training examples that have steps and are not in `scored_examples`. If there
    are none, or if `method` always uses `EXEMPLARS`, the `EXEMPLARS` are returned with a note. A
    zero-shot method gets no examples.
    """
    scored_keys, shots = {example.key for example in scored_examples}, []
    if method in ("few_shot_cot", "self_consistency") and split != "all":
        with contextlib.suppress(MissingSplitError):
            shots = [e for e in source.read_split("train") if e.steps and e.key not in scored_keys]
    if shots or method in ("direct", "zero_shot_cot", "tree_of_thoughts", "soft_thinking"):
        return shots[:SHOT_COUNT], []
    built_in_shots = [
        Example(e.question, tuple(subproblem.sentence for subproblem in e.subproblems), e.answer)
        for e in EXEMPLARS
    ]
    if any(example.key in scored_keys for example in built_in_shots):
        raise CoconutError(
            f"An evaluated question is also a few-shot example of {method}. Remove that question."
        )
    return built_in_shots, ["Its worked examples are model-written word problems."]


def _lock_directory(
    directory: epath.Path, identity: Mapping[str, Any]
) -> contextlib.AbstractContextManager[Any]:
    """Locks `directory`, unless it contains unrelated files or the calls of another `identity`."""
    identity_path, calls_path = directory / "prompt.json", directory / "calls.jsonl"
    if identity_path.exists() and calls_path.exists() and calls_path.read_bytes():
        # An unreadable prompt.json is safe to ignore: each cached call also has a model key.
        with contextlib.suppress(ValueError):
            if not identity.items() <= json.loads(identity_path.read_bytes()).items():
                raise CoconutError(
                    f"{directory} contains the calls of {identity_path.read_text()}. "
                    "Choose another --workdir."
                )
    if not identity_path.exists() and any(
        not name.startswith(".") for name in storage.list_names(directory)
    ):
        raise CoconutError(f"{directory} holds other files. Choose a new --workdir.")
    storage.write_atomically(identity_path, json.dumps(identity))
    return storage.lock_directory(directory)
