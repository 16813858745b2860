"""The README.md of an exported model. It may be published, so it contains no local path."""

import contextlib
import re
from pathlib import Path

import huggingface_hub

from coconut_jax.inference.scoring import choose_scorer
from coconut_jax.model.weights.pretrained import locate_model
from coconut_jax.run.model import Model
from coconut_jax.run.results import Results
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.tokens.layout import ANSWER_MARK

MODEL_CARD = """\
---
{metadata}
---

# {method}, trained with coconut-jax

It was trained from {base} on {data}, under the preset `{preset}`. {score}

```python
{loading_code}
print(pipe("Your question", return_full_text=False)[0]["generated_text"])
```

The answer follows `{mark}`. `trust_remote_code=True` runs custom_generate/generate.py, which adds
the model's prompt format and its thoughts to each question.

The method is from Hao et al., 2024 (arXiv 2412.06769).
"""
MODEL_CODE = """\
import transformers

pipe = transformers.pipeline("text-generation", "PATH_OR_NAME", trust_remote_code=True)"""
ADAPTER_CODE = """\
import peft
import transformers

pipe = transformers.pipeline("text-generation", "PATH/base", trust_remote_code=True)
pipe.model = peft.PeftModel.from_pretrained(pipe.model, "PATH")"""
TAGS = ("coconut", "latent-reasoning", "custom_generate")
SNAPSHOT_PATH = re.compile(r".*/models--([^/]+)/snapshots/[^/]+")  # In the cache of the Hub.


def format_model_card(run: Model, is_adapter: bool) -> str:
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
    metadata = huggingface_hub.ModelCardData(
        base_model=find_hub_name(settings.model) if settings.model else None,
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="text-generation",
        tags=list(TAGS),
    )
    return MODEL_CARD.format(
        metadata=metadata.to_yaml(),
        method=settings.method,
        base=format_name(settings.model) if settings.model else "scratch",
        data=data,
        preset=settings.preset,
        score=score,
        loading_code=ADAPTER_CODE if is_adapter else MODEL_CODE,
        mark=ANSWER_MARK.strip(),
    )


def find_hub_name(model: str) -> str | list[str] | None:
    """Returns the Hub's name for `model` or, for a local directory, its own card's `base_model`."""
    try:
        directory = locate_model(model, weights=False).resolve()
    except CoconutError:  # The base model of a stored run may have been deleted.
        return None
    if match := SNAPSHOT_PATH.fullmatch(directory.as_posix()):
        return match[1].replace("--", "/")
    with contextlib.suppress(Exception):  # The card may be missing, or have invalid YAML.
        return (huggingface_hub.metadata_load(directory / "README.md") or {}).get("base_model")
    return None


def _describe_score(results: Results) -> str:
    questions = "test" if results["split"] == "test" else "training"
    text = f" It scored {results['accuracy']:.1%} on {results['examples']:,} {questions} questions"
    left_out = {None: "It is not known whether it trained on any of them.", 0: ""}.get(
        results["left_out"], f"{results['left_out']} more were left out, since it trained on them."
    )
    return f"{text}, where the guessing baseline is {results['majority']:.1%}. {left_out}".rstrip()
