"""Published datasets: the URLs and checksums of their files, and the readers of their splits."""

import dataclasses
import hashlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from coconut_jax.data.example import Example
from coconut_jax.data.options import DataOptions
from coconut_jax.data.readers.files import read_examples
from coconut_jax.data.readers.texts import EQUATION
from coconut_jax.runtime.console import log_message
from coconut_jax.runtime.errors import CoconutError, MissingSplitError


class Download(NamedTuple):
    url: str
    checksum: str  # "sha256:...", or "git-blob:..." if no SHA-256 digest is published.

    @property
    def name(self) -> str:
        return PurePosixPath(self.url).name

    def matches_checksum(self, content: bytes) -> bool:
        git_blob_hash = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
        sha256 = hashlib.sha256(content).hexdigest()
        return self.checksum in (f"git-blob:{git_blob_hash}", f"sha256:{sha256}")


Fetch = Callable[[Download], Path]  # Returns the path of a local copy with a verified checksum.

GITHUB_RAW_URL = "https://raw.githubusercontent.com"
GITHUB_LFS_URL = "https://media.githubusercontent.com/media"
PROSQA_PATH = "facebookresearch/coconut/27273cb8cca4bb763c041a63b036d0c3b7cbbb48/data"
GSM8K_AUG_PATH = (
    "da03/Internalize_CoT_Step_by_Step/e06a32ee5e4cd117171daeb4755d2a97ece62761/data/gsm8k"
)
GSM8K_PATH = (
    "openai/grade-school-math/3101c7d5072418e28b9008a6636bde82a006892c/grade_school_math/data"
)

PROSQA = {
    "train": Download(
        f"{GITHUB_RAW_URL}/{PROSQA_PATH}/prosqa_train.json",
        "git-blob:cf26632b9d3f4e812966563eed769b1cfe40c624",
    ),
    "validation": Download(
        f"{GITHUB_RAW_URL}/{PROSQA_PATH}/prosqa_valid.json",
        "sha256:c74e0de24f1e90ec48b1a993e6458a7be4caeef3928f5104e3c2e45d689a5249",
    ),
    "test": Download(
        f"{GITHUB_RAW_URL}/{PROSQA_PATH}/prosqa_test.json",
        "sha256:82ddc0afe6ee30eb31bb16fa208e293e55278a20fa987098d48519cae7e12680",
    ),
}
GSM8K_AUG = {
    "train": Download(
        f"{GITHUB_LFS_URL}/{GSM8K_AUG_PATH}/train.txt",
        "sha256:0a3909a9e7d8d2f7ad6b8c7b5608aa744988d835f9bf874d4cf06ca77df6bf8c",
    ),
    "validation": Download(
        f"{GITHUB_RAW_URL}/{GSM8K_AUG_PATH}/valid.txt",
        "sha256:04f9bddfe8ac4846571b1e2b612b289c95770b5012fdb34cc36a597b041afb87",
    ),
    "test": Download(
        f"{GITHUB_RAW_URL}/{GSM8K_AUG_PATH}/test.txt",
        "sha256:e464efa2713fbcf423bdbfb482c543a6a086188c3d97c294b1d19a70c2a515e8",
    ),
}
GSM8K = {
    "train": Download(
        f"{GITHUB_RAW_URL}/{GSM8K_PATH}/train.jsonl",
        "sha256:17f347dc51477c50d4efb83959dbb7c56297aba886e5544ee2aaed3024813465",
    ),
    "test": Download(
        f"{GITHUB_RAW_URL}/{GSM8K_PATH}/test.jsonl",
        "sha256:3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14",
    ),
}

PAL_PATH = "reasoning-machines/pal/f81ca2a9777f002f98a6b4d0f10b61bd5c8feb02/datasets"
TEST_SETS = {
    "svamp": Download(
        f"{GITHUB_RAW_URL}/arkilpatel/SVAMP/689d7ccac74b9983a2ac7cc3b264f441b99e7c53/SVAMP.json",
        "sha256:5be77703a6d891ae476d7c082787ad361392aa02453b132516cdd5f4e7934e3e",
    ),
    "gsm_hard": Download(
        f"{GITHUB_RAW_URL}/{PAL_PATH}/gsmhardv2.jsonl",
        "sha256:2032b0188a49ac0ec38cbe1e695e7d62d6dddc44bbb64f920728aca710e9ddef",
    ),
    "multiarith": Download(
        f"{GITHUB_RAW_URL}/{PAL_PATH}/mawpsmultiarith.jsonl",
        "sha256:12e8295088364af21fb6591dbdbd1dda452aade57227f63d725677471ded2951",
    ),
}


def read_test_set(name: str, split: str, fetch: Fetch, options: DataOptions) -> list[Example]:
    return read_examples(fetch(TEST_SETS[name]))


def read_prosqa_official(split: str, fetch: Fetch, options: DataOptions) -> list[Example]:
    return read_examples(fetch(PROSQA[split]))


def read_gsm8k_aug(split: str, fetch: Fetch, options: DataOptions) -> list[Example]:
    """Returns `split` of GSM8k-Aug. The training split excludes the validation questions."""
    examples = _read_gsm8k_aug_file(fetch(GSM8K_AUG[split]))
    if split != "train":
        return examples
    validation_keys = {example.key for example in read_gsm8k_aug("validation", fetch, options)}
    training_examples = [example for example in examples if example.key not in validation_keys]
    if len(training_examples) < len(examples):
        log_message(
            f"Removed {len(examples) - len(training_examples)} training example(s) "
            "that are also in the validation split."
        )
    return training_examples


def read_gsm8k(split: str, fetch: Fetch, options: DataOptions) -> list[Example]:
    """Returns `split` of GSM8k.

    GSM8k has no validation split, so this uses the validation questions of GSM8k-Aug, which come
    from GSM8k's training file.
    """
    examples = read_examples(fetch(GSM8K["test" if split == "test" else "train"]))
    if split != "test":
        validation_keys = {example.key for example in read_gsm8k_aug("validation", fetch, options)}
        examples = [e for e in examples if (e.key in validation_keys) == (split == "validation")]

    def convert_steps(lines: tuple[str, ...]) -> tuple[str, ...]:
        if options.sentences:
            return tuple(EQUATION.sub("", line) for line in lines)
        return tuple(EQUATION.findall("\n".join(lines)))

    return [dataclasses.replace(e, steps=convert_steps(e.steps)) for e in examples]


def _read_gsm8k_aug_file(path: Path) -> list[Example]:
    """Parses a GSM8k-Aug file as leniently as the Coconut authors' code does.

    A language model wrote these lines, and that parser accepts all of them.
    """
    examples = []
    for line_number, line in enumerate(path.read_text(encoding="utf-8").rstrip().split("\n"), 1):
        question, rest, *_ = line.split("||")
        steps, answer = rest.partition("##")[0].split(), line.rpartition("##")[2].strip()
        origin = f"{path}, line {line_number}"
        examples.append(Example(question.strip(), tuple(steps), answer, None, origin))
    return examples


def find_local_file(directory: Path, file: Download) -> Path:
    """Returns the copy of `file` in `directory` or its subdirectories whose checksum matches.

    With `directory` bound, this is a `Fetch`.
    """
    candidates = sorted(directory.expanduser().rglob(file.name))
    for path in candidates:
        if file.matches_checksum(path.read_bytes()):
            return path
    if candidates:
        raise CoconutError(
            f"{candidates[0]} does not match the checksum of {file.url}.\n"
            "Download it again or, to use files of your own, pass their directory as --dataset."
        )
    raise MissingSplitError(f"{directory} has no {file.name}. Download {file.url} into it.")
