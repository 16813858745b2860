"""`import`: converts a checkpoint of the authors' code into a run directory."""

from pathlib import Path
from typing import Any

from coconut_jax.data.options import DataOptions
from coconut_jax.methods.codi import ANSWER_PROMPT
from coconut_jax.methods.settings import MAX_STAGE
from coconut_jax.model import factory
from coconut_jax.model.weights.backbone import Backbone
from coconut_jax.model.weights.configs import read_exported_settings
from coconut_jax.model.weights.pretrained import locate_model, open_tensors
from coconut_jax.run.checkpoints import CheckpointWriter, Progress
from coconut_jax.run.config import Config
from coconut_jax.run.directory import RunDirectory
from coconut_jax.run.model import Model
from coconut_jax.run.questions import read_exported_hashes
from coconut_jax.run.results import ModelInfo
from coconut_jax.run.saved import SavedRun
from coconut_jax.run.trained_on import UNKNOWN_HASHES
from coconut_jax.runtime import devices, sharding, storage
from coconut_jax.runtime.errors import CoconutError, look_up
from coconut_jax.runtime.flags import require_in_range
from coconut_jax.runtime.public import public_api
from coconut_jax.tools.exchange import author_formats
from coconut_jax.tools.exchange.author_formats import AuthorCheckpoint
from coconut_jax.tools.exchange.exported import read_export
from coconut_jax.tools.exchange.exporting import describe_thinking
from coconut_jax.tools.exchange.files import read_tensors
from coconut_jax.training.presets import PAPER
from coconut_jax.training.train_step import TrainState

PLAIN_METHODS = ("cot", "no_cot")  # For these, the authors save the backbone alone.
THOUGHT_COUNT_HINTS = {
    "coconut": "c_thought x min(stage, max_latent_stage): 6 in Coconut's recipes, 10 in SIM-CoT's",
    "codi": "6 in their recipes",
}


class ImportResult(ModelInfo):
    thoughts: int


@public_api
def import_run(
    workdir: storage.PathLike,
    input: str | Path,
    *,
    thoughts: int | None = None,
    model: str | None = None,
    method: str | None = None,
    lora_alpha: float | None = None,
) -> ImportResult:
    """Makes a run from a checkpoint of Coconut, CODI, PCCoT, SIM-CoT, plain CoT or `export`.

    Args:
        workdir: The new run directory.
        input: The checkpoint's file, or its directory.
        thoughts: The number of thoughts that it was trained with. Only PCCoT records that.
        model: The model that it was tuned from, for its settings and tokenizer.
        method: For a checkpoint of the backbone alone, "cot" (the default) or "no_cot".
        lora_alpha: For CODI, which does not record it. By default, the authors' 32.

    Example:
        coconut_jax.import_run("runs/theirs", "checkpoint_49", thoughts=6)
    """
    require_in_range("thoughts", thoughts, 0, MAX_STAGE)
    if storage.list_names((directory := RunDirectory(workdir)).path):
        raise CoconutError(f"{directory.path} is not empty. Choose a new --workdir.")
    require_in_range("lora_alpha", lora_alpha, 1e-6)
    path = Path(input).expanduser()
    input_directory = (path if path.is_dir() else path.parent).resolve()
    is_export = path.is_dir() or path.name == "model.safetensors"
    if thinking := is_export and read_exported_settings(input_directory):
        values, backbone = read_export(input_directory, thinking, method, thoughts)
        trained_on = read_exported_hashes(str(input_directory))
    else:
        checkpoint = AuthorCheckpoint(read_tensors(path), path, model or str(PAPER.model))
        values, trained_on = _infer_settings(checkpoint, method, thoughts), UNKNOWN_HASHES
        backbone = _convert_backbone(checkpoint, lora_alpha or PAPER.lora_alpha)
    if lora_alpha and values["method"] != "codi":
        raise CoconutError("--lora_alpha is only for CODI's checkpoints. Drop it.")
    (architecture, params, tokenizer), thoughts = backbone, int(values["max_stage"])
    with devices.use_mesh():
        fixed = {"preset": "imported", "imported": True, "dtype": factory.choose_dtype()}
        fixed["chat_template"] = tokenizer.chat_format is not None
        settings = PAPER.update(fixed | values)
        config = Config(
            settings,
            architecture,
            dataset="",
            data_options=DataOptions(),
            generated=False,
            fingerprints={},
            longest_proof=thoughts,
            longest_reasoning=0,
            decode_limit=settings.max_new_tokens,
            epoch_updates=0,  # So the run is complete with no update.
        )
        with directory.lock():
            directory.write_config(config)
            directory.write_data(tokenizer, {}, trained_on)
            writer = CheckpointWriter(directory.checkpoints)
            progress = Progress(stage=config.curriculum.last_stage, thoughts=thoughts, best_step=0)
            writer.save(TrainState(sharding.shard_params(params), None), progress)
            writer.close()
        imported = Model(SavedRun.open(directory.path))
        if thinking and describe_thinking(settings.method, imported.create_reasoner()) != thinking:
            directory.path.rmtree()
            raise CoconutError(f"No built-in method has the prompt format of {input_directory}.")
        return ImportResult(**imported.describe(), thoughts=thoughts)


def _infer_settings(
    checkpoint: AuthorCheckpoint, requested_method: str | None, thoughts: int | None
) -> dict[str, Any]:
    method, path, values = checkpoint.method, checkpoint.path, {}
    if method is None:
        if thoughts:
            raise CoconutError(f"{path} holds a backbone alone, with no thoughts. Drop --thoughts.")
        look_up(
            "method for a backbone alone", requested_method or "cot", dict.fromkeys(PLAIN_METHODS)
        )
        method, thoughts = requested_method or "cot", 0
    elif requested_method not in (None, method):
        raise CoconutError(f"{path} holds a {method} model. Drop --method.")
    elif method == "pccot":
        recorded = checkpoint.read_setting("pccot_args.json", "num_latent_tokens", int)
        if thoughts not in (None, recorded):
            raise CoconutError(f"{path} was trained with {recorded} thoughts. Drop --thoughts.")
        values["answer_prompt"] = checkpoint.read_setting(
            "pccot_args.json", "answer_prompt", str, ANSWER_PROMPT
        )
        values["iterations"] = checkpoint.read_setting("config.json", "num_iterations", int)
        thoughts = recorded
    elif thoughts is None:
        raise CoconutError(
            "The authors' checkpoints do not record their thought count. Pass it as --thoughts.\n"
            f"It is {THOUGHT_COUNT_HINTS[method]}."
        )
    return {"method": method, "model": checkpoint.model, "max_stage": thoughts, **values}


def _convert_backbone(checkpoint: AuthorCheckpoint, lora_alpha: float) -> Backbone:
    match checkpoint.method:
        case "coconut":
            return author_formats.convert_coconut(checkpoint)
        case "codi":
            return author_formats.convert_codi(checkpoint, lora_alpha)
        case "pccot":
            return author_formats.convert_pccot(
                checkpoint, open_tensors(locate_model(checkpoint.model))
            )
    return author_formats.convert_backbone(checkpoint)
