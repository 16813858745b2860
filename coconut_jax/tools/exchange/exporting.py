"""`export`: writes a run as a directory that `transformers` loads."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

from coconut_jax.inference.reasoner import Reasoner
from coconut_jax.methods.coconut_learned_stop import HaltingThinker
from coconut_jax.methods.pause import PauseThinker
from coconut_jax.model import lora
from coconut_jax.model.transformer import is_backbone_name, unroll_layers
from coconut_jax.model.weights.backbone import Backbone, save_backbone
from coconut_jax.run.model import load
from coconut_jax.run.results import ModelInfo
from coconut_jax.run.trained_on import HASHES_FILE_NAME
from coconut_jax.runtime import storage
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.runtime.public import public_api
from coconut_jax.thinking.thinker import Thinker
from coconut_jax.thinking.wrapper import unwrap_params, unwrap_thinker
from coconut_jax.tokens.chat import QUESTION_PLACEHOLDER
from coconut_jax.tokens.layout import Encoded
from coconut_jax.tokens.tokenizer import Tokenizer
from coconut_jax.tools.exchange.model_card import format_model_card
from coconut_jax.tools.exchange.peft_adapter import write_adapter

GENERATE_SOURCE = Path(__file__).with_name("custom_generate.py")
# Training has one turn, so the question is the lines of a chat's messages.
QUESTION_TEMPLATE = """{{ messages | map(attribute="content") | map("trim") | join("\\n") }}"""


class ExportResult(ModelInfo):
    output: str
    thoughts: int


@public_api
def export(
    workdir: storage.PathLike,
    output: str | Path,
    *,
    dtype: Literal["float32", "bfloat16"] = "float32",
    adapter: bool = False,
) -> ExportResult:
    """Writes a run's model as a directory that `transformers` loads.

    With `trust_remote_code=True`, its `generate` gives the run's replies. A model that the
    directory cannot represent, such as one with a projection between its thoughts, is refused.
    Repeated layers are copied.

    Args:
        workdir: The run directory. Its checkpoint is the one that `load` takes.
        output: A new or empty local directory.
        dtype: The weights' precision. bfloat16 halves the size, and may change replies.
        adapter: For a run with LoRA, writes an adapter for PEFT, and the frozen model in its
            subdirectory base. By default, the two are merged.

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
    if adapter and not architecture.lora_rank:
        raise CoconutError("--adapter needs a run that was trained with --lora_rank. Drop it.")
    if adapter and architecture.convolution_width:
        raise CoconutError("PEFT cannot adapt a model with convolutions. Drop --adapter.")
    with model.use_mesh():
        thinking = describe_thinking(model.config.settings.method, model.create_reasoner())
        params = model.thinker.get_backbone_params(model.params)
        weights = (
            lora.select_frozen(params) if adapter else lora.merge_adapters(architecture, params)
        )
    weights = jax.tree.map(lambda x: np.asarray(x, dtype), weights)
    tokenizer.backend.chat_template = _create_chat_template(tokenizer)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as temporary_directory:
        directory = Path(temporary_directory, "model")  # Renamed to `target` once it is complete.
        model_directory = directory / "base" if adapter else directory
        backbone = Backbone(*unroll_layers(architecture, weights), tokenizer)
        save_backbone(model_directory, backbone, coconut=thinking)
        _write_generation_files(model_directory, tokenizer, thinking, dtype)
        (model_directory / HASHES_FILE_NAME).write_bytes(model.trained_on.to_bytes())
        if adapter:
            write_adapter(
                directory, Backbone(*unroll_layers(architecture, params), tokenizer), dtype
            )
        (directory / "README.md").write_text(format_model_card(model, adapter), encoding="utf-8")
        directory.replace(target)
    return ExportResult(**model.describe(), output=str(target), thoughts=thinking["thoughts"])


def _create_chat_template(tokenizer: Tokenizer) -> str:
    """Returns a template that renders the prompt that the run has for a question."""
    bos = tokenizer.decode(tokenizer.encode([""], special_tokens=True)[0])
    chat_format = tokenizer.chat_format
    texts = chat_format.prompt.split(QUESTION_PLACEHOLDER) if chat_format else (bos, "\n")
    # As string literals, the texts are not interpreted, even if a system prompt has Jinja's syntax.
    return QUESTION_TEMPLATE.join("{{ " + json.dumps(x, ensure_ascii=False) + " }}" for x in texts)


def _write_generation_files(
    directory: Path, tokenizer: Tokenizer, thinking: dict[str, Any], dtype: str
) -> None:
    """Adds the code and the defaults under which `transformers` gives the run's replies."""
    (directory / "custom_generate").mkdir()
    shutil.copyfile(GENERATE_SOURCE, directory / "custom_generate/generate.py")
    generation_config = {
        "do_sample": False,
        "max_new_tokens": thinking["max_new_tokens"],
        "suppress_tokens": thinking.get("suppressed"),
        "eos_token_id": tokenizer.eos,
        "pad_token_id": tokenizer.eos,
    }
    tokenizer_config = json.loads((directory / "tokenizer_config.json").read_bytes()) | {
        "pad_token": tokenizer.backend.eos_token,
        "padding_side": "left",
        "clean_up_tokenization_spaces": False,
    }
    tokenizer_config.pop("response_template", None)  # It parses the base model's chat replies.
    configs = {
        "config.json": json.loads((directory / "config.json").read_bytes()) | {"dtype": dtype},
        "generation_config.json": generation_config,
        "tokenizer_config.json": tokenizer_config,
    }
    for name, config in configs.items():
        (directory / name).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def describe_thinking(method: str, reasoner: Reasoner) -> dict[str, Any]:
    """Returns the entry `coconut` of config.json, which says how to prompt the exported model."""
    thinker, question = unwrap_thinker(reasoner.thinker), [-1]
    params = unwrap_params(reasoner.thinker, reasoner.params)
    # The generated code implements these three classes, and no override of their methods.
    supported, stop = Thinker if thinker.feeds_back else PauseThinker, None
    extra_names = [name for name in params if not is_backbone_name(name)]
    if isinstance(thinker, HaltingThinker):
        supported, head = HaltingThinker, params["stop"]
        stop = {"weight": head["weight"].tolist(), "bias": head["bias"].item()}
        extra_names.remove("stop")
    if extra_names:
        raise _create_export_error(method, f"its parameters {', '.join(map(repr, extra_names))}")
    for name in ("between", "should_halt", "think"):
        if getattr(type(thinker), name) is not getattr(supported, name):
            raise _create_export_error(method, f"its own {name}")
    row = reasoner.layout.arrange(reasoner.tokenizer, Encoded(question, [], []))
    if row.prompt[:1] != question or min([0, *row.prompt[1:], *row.suffix]) < 0:
        raise _create_export_error(method, "its layout of the question")
    if reasoner.generates_prefix:
        raise CoconutError("This run still generates steps before it thinks. Finish it first.")
    chat_format = reasoner.tokenizer.chat_format
    suppressed = list(reasoner.layout.get_suppressed_token_ids(reasoner.tokenizer))
    return {
        "before": row.prompt[1:],
        "thoughts": row.thoughts,
        "pause": None if thinker.feeds_back else reasoner.tokenizer.latent,
        "stop": stop,
        "after": row.suffix,
        "ends": reasoner.layout.eos_count,
        "max_new_tokens": reasoner.max_new_tokens,
        **({"suppressed": suppressed} if suppressed else {}),
        **({"chat": chat_format._asdict()} if chat_format else {}),
    }


def _create_export_error(method: str, component: str) -> CoconutError:
    return CoconutError(
        f"{method} cannot be exported: transformers cannot represent {component}.\n"
        "Share the run directory instead, which coconut_jax.load opens."
    )
