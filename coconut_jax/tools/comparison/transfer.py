"""A GSM8k run's scores on three other sets of word problems, as later papers report them."""

from collections.abc import Sequence

from coconut_jax.data.options import DataOptions
from coconut_jax.run.directory import RunDirectory
from coconut_jax.run.model import load
from coconut_jax.run.results import Results
from coconut_jax.runtime.errors import CoconutError, summarize_error
from coconut_jax.tools.comparison.scored_run import ScoredRun, read_trained_run
from coconut_jax.training.presets import RECIPE_BY_DATASET

TEST_SETS = ("svamp", "gsm_hard", "multiarith")


def is_gsm8k(result: Results) -> bool:
    config = RunDirectory(result["workdir"]).read_config()
    return RECIPE_BY_DATASET.get(config.dataset, config.settings.recipe) == "gsm8k"


def score_transfer(
    results: Sequence[Results], local_files: str | None
) -> tuple[dict[str, list[ScoredRun]], list[str]]:
    """Returns each run's results on each of `TEST_SETS`, and a note for each unavailable set."""
    scores: dict[str, list[ScoredRun]] = {name: [] for name in TEST_SETS}
    notes = []
    for result in results:
        model = load(result["workdir"])
        for name in list(scores):
            try:
                questions = model.select_questions(
                    name, "test", DataOptions(local_files=local_files)
                )
                questions = questions.take_first(model.config.settings.eval_examples)
                score, predictions = model.score(questions)
            except CoconutError as error:
                notes.append(f"It is not scored on {name}: {summarize_error(error)}")
                del scores[name]
            else:
                transferred = Results(**{**result, **score, "overlap": {}})
                scores[name].append(read_trained_run(transferred, predictions))
    return scores, notes
