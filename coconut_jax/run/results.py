"""The results that commands return. They are dictionaries, which `--json` prints."""

from typing import NotRequired, TypedDict

from coconut_jax.inference.reasoner import PREDICTION_FIELDS, Prediction, Summary
from coconut_jax.inference.voting import Votes


class Checkpoint(TypedDict):
    step: int  # The number of updates before it.
    stage: int


class ModelInfo(TypedDict):
    """The model that a result came from."""

    method: str
    preset: str
    complete: bool
    checkpoint: Checkpoint
    workdir: str


class ScoreContext(TypedDict):
    """The context that is reported with every score."""

    left_out: int | None  # The number of training questions that were removed, if it is known.
    majority: float  # The guessing baseline: the most frequent answer, or a random option.
    notes: list[str]


class Score(ModelInfo, Summary, ScoreContext):
    dataset: str
    title: str  # The data set's display name, which says whether it is generated or a toy version.
    generated: bool
    split: str
    sampling: NotRequired[Votes]  # Only with `samples`. Then `accuracy` is the majority vote's.
    pass_at_k: NotRequired[dict[str, float]]  # Only with `samples`, by k.


class Results(Score):
    """A run's results.json. Times and counts are totals over all resumptions."""

    device: str
    mesh: dict[str, int]
    overlap: dict[str, int]  # The number of questions that each pair of splits shares.
    seconds: float  # Wall time, with preparation, compilation and evaluation.
    waiting_seconds: float  # An upper bound on the device's idle time.
    steps: int
    stages: int
    train_step_compilations: int  # Executables that were built, or loaded from the cache.
    example: Prediction  # Without extra fields. The copy that `share` writes lacks this entry.


def drop_extra_fields(prediction: Prediction) -> Prediction:
    """Returns the greedy `prediction` without the data file's unused fields."""
    return {x: prediction[x] for x in PREDICTION_FIELDS if x in prediction and x != "samples"}
