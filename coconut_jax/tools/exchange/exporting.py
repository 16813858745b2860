"""`export`: writes a run as a directory that `transformers` loads."""

import os
import tempfile
from pathlib import Path
from typing import Any

from coconut_jax.inference.reasoner import Reasoner
from coconut_jax.inference.scoring import choose_scorer
from coconut_jax.model import lora
from coconut_jax.model.transformer import is_backbone_name, unroll_layers
from coconut_jax.model.weights.backbone import Backbone, save_backbone
from coconut_jax.run.model import Model, load
from coconut_jax.run.results import ModelInfo, Results
from coconut_jax.run.trained_on import HASHES_FILE_NAME
from coconut_jax.runtime import storage
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.runtime.public import public_api
from coconut_jax.thinking.exploration import ExploringThinker, select_policy_params
from coconut_jax.tokens.layout import ANSWER_MARK, Encoded

MODEL_CARD = """\
---
library_name: transformers
tags: [coconut, latent-reasoning]
---

# {method}, trained with coconut-jax

It was trained from {base} on {data}, under the preset `{preset}`. {score}

`generate` alone does not think. Under `coconut`, config.json says how to ask a question:

1. Tokenize the question with a newline after it, and add the ids in `before`.
2. Add up to `thoughts` inputs. Each is the last hidden state or, if `pause` is an id, that token.
   With a `stop` head, add no more after one for which `weight . thought + bias` is above 0.
3. Add the ids in `after`, and decode greedily until `ends` end-of-text tokens have come.
4. The answer follows `{mark}`.

docs/exchange.md of coconut-jax has this in PyTorch.
The method is from Hao et al., 2024 (arXiv 2412.06769).
"""


class ExportResult(ModelInfo):
    output: str
    thoughts: int


@public_api
def export(workdir: storage.PathLike, output: str | Path) -> ExportResult:
    """Writes a run's model as a directory that `transformers` loads, in float32.

    A model that the directory cannot represent, such as one with a projection between its thoughts,
    is refused. LoRA's adapters are merged into the weights, and repeated layers are copied.

    Args:
        workdir: The run directory. Its checkpoint is the one that `load` takes.
        output: A new or empty local directory.

    Example:
        coconut_jax.export("runs/first", "exported")
    """
    target = Path(output).expanduser().resolve()
    if storage.is_remote(output) or target.is_file() or any(target.glob("*")):
        raise CoconutError(
            f"--output should be a new or empty local directory, and {output} is not."
        )
    model = load(os.fspath(workdir))
    architecture, tokenizer = model.config.architecture, model.tokenizer
    with model.use_mesh():
        thinking = describe_thinking(model.config.settings.method, model.create_reasoner())
        weights = lora.merge_adapters(architecture, model.thinker.backbone(model.params))
    architecture, weights = unroll_layers(architecture, weights)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as temporary_directory:
        directory = Path(temporary_directory, "model")  # Renamed to `target` once it is complete.
        save_backbone(directory, Backbone(architecture, weights, tokenizer), coconut=thinking)
        (directory / HASHES_FILE_NAME).write_bytes(model.trained_on.to_bytes())
        (directory / "README.md").write_text(_format_model_card(model), encoding="utf-8")
        directory.replace(target)
    return ExportResult(**model.describe(), output=str(target), thoughts=thinking["thoughts"])


def describe_thinking(method: str, reasoner: Reasoner) -> dict[str, Any]:
    """Returns the entry `coconut` of config.json, which says how to prompt the exported model."""
    thinker, question, params = reasoner.thinker, [-1], reasoner.params
    if isinstance(thinker, ExploringThinker):
        thinker, params = thinker.policy, select_policy_params(params)
    exported = thinker.exported(params, reasoner.tokenizer.latent)
    extra_names = [name for name in params if not is_backbone_name(name) and name not in exported]
    if extra_names:
        raise _create_export_error(method, f"its parameters {', '.join(map(repr, extra_names))}")
    # A class that overrides how thoughts are computed must override `exported` too.
    for thinker_class in type(thinker).__mro__:
        if "exported" in vars(thinker_class):
            break
        if changed := vars(thinker_class).keys() & {"think", "between", "should_halt"}:
            raise _create_export_error(method, f"its own {min(changed)}")
    row = reasoner.layout.arrange(reasoner.tokenizer, Encoded(question, [], []))
    if row.prompt[:1] != question or min([0, *row.prompt[1:], *row.suffix]) < 0:
        raise _create_export_error(method, "its layout of the question")
    if reasoner.generates_prefix:
        raise CoconutError("This run still generates steps before it thinks. Finish it first.")
    return {
        "before": row.prompt[1:],
        "thoughts": row.thoughts,
        "pause": exported.get("pause"),
        "stop": exported.get("stop"),
        "after": row.suffix,
        "ends": reasoner.layout.ends,
        "max_new_tokens": reasoner.max_new_tokens,
    }


def _create_export_error(method: str, component: str) -> CoconutError:
    return CoconutError(
        f"{method} cannot be exported: transformers cannot represent {component}.\n"
        "Share the run directory instead, which coconut_jax.load opens."
    )


def _format_model_card(run: Model) -> str:
    """Returns README.md. It may be published, so it contains no local path."""
    config, settings = run.config, run.config.settings

    def format_name(path: str) -> str:
        return f"`{Path(path).name.replace('`', '')}`"

    data, score = "unknown data", "It was imported from a checkpoint of the authors' code."
    if config.dataset:
        data = config.title if config.generated else format_name(config.dataset)
        unfinished = "" if run.complete else " of an unfinished run"
        score = f"The checkpoint is from update {run.checkpoint.step:,}{unfinished}."
    results = run.directory.read_results()
    if run.complete and results and results["checkpoint"] == run.describe()["checkpoint"]:
        is_current = results["scoring"] == choose_scorer(config.dataset).name
        score += _describe_score(results) if is_current else ""
    return MODEL_CARD.format(
        method=settings.method,
        base=format_name(settings.model) if settings.model else "scratch",
        data=data,
        preset=settings.preset,
        score=score,
        mark=ANSWER_MARK.strip(),
    )


def _describe_score(results: Results) -> str:
    questions = "test" if results["split"] == "test" else "training"
    text = f" It scored {results['accuracy']:.1%} on {results['examples']:,} {questions} questions"
    left_out = {None: "It is not known whether it trained on any of them.", 0: ""}.get(
        results["left_out"], f"{results['left_out']} more were left out, since it trained on them."
    )
    return f"{text}, where the guessing baseline is {results['majority']:.1%}. {left_out}".rstrip()
