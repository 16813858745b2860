"""Reads and writes weights in Hugging Face's format. Every tensor's name and shape is checked."""

import contextlib
import dataclasses
import hashlib
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import huggingface_hub  # It imports most of its submodules on first use.
import numpy as np
import safetensors.numpy
from flax import traverse_util

from coconut_jax.model.architecture import Architecture
from coconut_jax.model.transformer import Params, compute_param_shapes
from coconut_jax.runtime.errors import CoconutError, summarize_error

FILES = ["*.json", "*.jinja", "merges.txt", "trained_on.npz"]  # All model files except the weights.
WEIGHTS_PATTERN = "model*.safetensors"
# Matches the constant buffers that old checkpoints store. They are ignored.
BUFFER_NAME = re.compile(r".*\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)")
HEAD = "lm_head.weight"

Index = tuple[slice, ...]


@dataclasses.dataclass(frozen=True)
class LazyTensor:
    """A tensor that is read from its file only when it is sliced. Only that slice is read."""

    shape: tuple[int, ...]
    read: Callable[[Index], Any]
    dtype: ClassVar = np.dtype(np.float32)

    @classmethod
    def from_array(cls, array: np.ndarray) -> "LazyTensor":
        return cls(array.shape, array.__getitem__)

    def __getitem__(self, index: Index) -> np.ndarray:
        return np.asarray(self.read(index), self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self[(slice(None),) * len(self.shape)]

    @property
    def T(self) -> "LazyTensor":
        return LazyTensor(self.shape[::-1], lambda index: self[index[::-1]].T)

    def take(self, rows: np.ndarray) -> "LazyTensor":
        """Returns a lazy tensor of the rows of this matrix at the indices `rows`."""

        def read(index: Index) -> np.ndarray:
            selected_rows = rows[index[0]]
            return self[slice(selected_rows.min(), selected_rows.max() + 1), index[1]][
                selected_rows - selected_rows.min()
            ]

        return LazyTensor((len(rows), self.shape[1]), read)


def locate_model(model: str, weights: bool = True) -> Path:
    """Returns the directory of `model`, which is a local directory or a Hugging Face name.

    A named model is downloaded, with its weights only if `weights` is true.
    """
    if (directory := Path(model).expanduser()).is_dir():
        return directory
    from huggingface_hub.errors import GatedRepoError  # noqa: PLC0415  It is slow to import.

    files = [*FILES, WEIGHTS_PATTERN] if weights else FILES
    try:
        with _hide_progress_bars_unless_tty():
            return Path(
                huggingface_hub.snapshot_download(
                    model, allow_patterns=files, ignore_patterns="*/*"
                )
            )
    except GatedRepoError as error:
        raise CoconutError(
            f"The model {model!r} is gated. Accept its licence at https://huggingface.co/{model},\n"
            "and set HF_TOKEN to a token of that account."
        ) from error
    except Exception as error:  # The hub's errors and its HTTP client's share no base class.
        raise CoconutError(
            f"The model {model!r} is not a directory, and cannot be downloaded "
            f"({summarize_error(error)}).\n"
            "Check the name and the network, or pass a local directory as --model."
        ) from error


def compute_digest(directory: Path) -> str:
    """Returns a digest of the weights, the configuration and the tokenizer in `directory`."""
    digest = hashlib.sha256()
    for path in sorted(
        path for pattern in (*FILES, WEIGHTS_PATTERN) for path in directory.glob(pattern)
    ):
        if path.resolve().parent.name == "blobs":  # The hub's cache names a file by its digest.
            digest.update(path.resolve().name.encode())
        else:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


@contextlib.contextmanager
def _hide_progress_bars_unless_tty() -> Iterator[None]:
    from huggingface_hub import utils as hub_utils  # noqa: PLC0415

    if sys.stderr.isatty() or hub_utils.are_progress_bars_disabled():
        yield
        return
    hub_utils.disable_progress_bars()
    try:
        yield
    finally:
        hub_utils.enable_progress_bars()


def get_hugging_face_name(path: tuple[str, ...], family: str = "gpt2") -> str:
    """Returns Hugging Face's name for the parameter at `path`, without the base model's prefix.

    For example, ("h_0", "attn_c_attn", "kernel") becomes "h.0.attn.c_attn.weight".
    """
    modules = [re.sub(r"^(h|attn|self_attn|mlp)_", r"\1.", module) for module in path[:-1]]
    if family != "gpt2":
        renamed = {"wte": "embed_tokens", "ln_f": "norm"}
        modules[0] = renamed.get(modules[0], modules[0].replace("h.", "layers."))
    return ".".join([*modules, "bias" if path[-1] == "bias" else "weight"])


def is_transposed(path: tuple[str, ...], family: str) -> bool:
    """Returns whether Hugging Face stores the parameter at `path` as (output, input).

    This package stores matrices as (input, output), and so do GPT-2's checkpoints.
    """
    return family != "gpt2" and path[-1] == "kernel"


def read_params(directory: Path, architecture: Architecture) -> Params:
    """Returns the parameters of `architecture` in `directory`, as lazy tensors."""
    return match_tensors(
        open_tensors(directory), architecture, f"{directory} do not match its config.json"
    )


def write_params(directory: Path, params: Params, family: str) -> None:
    """Writes `params` to model.safetensors in `directory`, under the names of `family`."""
    tensors, prefix = {}, "transformer." if family == "gpt2" else "model."
    for path, stored in traverse_util.flatten_dict(params).items():
        name, array = get_hugging_face_name(path, family), np.asarray(stored)
        array = np.ascontiguousarray(array.T if is_transposed(path, family) else array)
        tensors[name if name == HEAD else prefix + name] = array
    file = directory / "model.safetensors"
    file.touch()
    mode = (
        file.stat().st_mode
    )  # That of any new file. safetensors ignores the umask, and sets 0600.
    safetensors.numpy.save_file(tensors, file, {"format": "pt"})
    file.chmod(mode)


def strip_base_model_prefix(stored: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Returns `stored` without the base model's name prefix, which a model with a head adds."""
    return {re.sub(r"^(transformer|model)\.", "", name): x for name, x in stored.items()}


def match_tensors(
    stored: Mapping[str, LazyTensor], architecture: Architecture, mismatch_description: str
) -> Params:
    """Returns the parameters of `architecture` from `stored`, which has Hugging Face's names.

    A tensor that is missing, unexpected or of the wrong shape raises an error, whose message begins
    with "The weights in " and `mismatch_description`.
    """
    tensors = {
        name: x
        for name, x in strip_base_model_prefix(stored).items()
        if not BUFFER_NAME.fullmatch(name)
    }
    family = architecture.family
    embedding_name = get_hugging_face_name(("wte", "embedding"), family)
    if architecture.tied_head and HEAD in tensors:
        head = tensors.pop(HEAD)
        if not np.array_equal(head, tensors.setdefault(embedding_name, head)):
            tensors[HEAD] = head
    params, errors = {}, []
    for path, array in traverse_util.flatten_dict(compute_param_shapes(architecture)).items():
        name, needs_transpose = get_hugging_face_name(path, family), is_transposed(path, family)
        expected = array.shape[::-1] if needs_transpose else array.shape
        if (tensor := tensors.pop(name, None)) is None:
            errors.append(f"{name} is missing")
        elif tensor.shape != expected:
            errors.append(f"{name} has shape {tensor.shape}, not {expected}")
        else:
            params[path] = tensor.T if needs_transpose else tensor
    if errors := errors + [f"{name} is unexpected" for name in tensors]:
        remainder = f", and {len(errors) - 3} more" if len(errors) > 3 else ""
        raise CoconutError(
            f"The weights in {mismatch_description}: {'; '.join(errors[:3])}{remainder}."
        )
    return traverse_util.unflatten_dict(params)


def open_tensors(directory: Path) -> dict[str, LazyTensor]:
    """Returns the tensors in the single or sharded model.safetensors of `directory`, by name."""
    files = sorted(directory.glob("model.safetensors")) or sorted(
        directory.glob("model-*.safetensors")
    )
    if not files:
        raise CoconutError(
            f"{directory} has no model.safetensors. If its weights are in PyTorch's format, load "
            "them with transformers and call save_pretrained."
        )
    return open_safetensors(files)


def open_safetensors(files: Sequence[Path]) -> dict[str, LazyTensor]:
    tensors = {}
    for file in files:
        try:
            reader = safetensors.safe_open(file, "numpy")
        except safetensors.SafetensorError as error:
            raise CoconutError(f"{file} is damaged ({summarize_error(error)}).") from error
        for name in reader.keys():  # noqa: SIM118  It is not a dict.
            if name in tensors:
                raise CoconutError(
                    f"{name} is in several files of {file.parent}. Keep only one checkpoint there."
                )
            tensor_slice = reader.get_slice(name)
            tensors[name] = LazyTensor(tuple(tensor_slice.get_shape()), tensor_slice.__getitem__)
    return tensors
