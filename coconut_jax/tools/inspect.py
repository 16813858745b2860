"""`inspect`: the tokens, loss and gradient norm of a first batch."""

from collections.abc import Sequence
from typing import Annotated, Any, TypedDict

import jax
import optax

from coconut_jax.data.example import Example
from coconut_jax.data.memory import AnyDataset
from coconut_jax.methods.settings import MAX_STAGE
from coconut_jax.methods.stage import Proofs
from coconut_jax.model import factory
from coconut_jax.run.flags import RunFlags
from coconut_jax.run.initialization import create_backbone, create_initial_params
from coconut_jax.runtime import devices
from coconut_jax.runtime.flags import Range
from coconut_jax.runtime.public import public_api
from coconut_jax.tokens.corpus import Corpus
from coconut_jax.tokens.layout import encode_examples, require_fits_context
from coconut_jax.tokens.tokenizer import Tokenizer
from coconut_jax.training.curriculum import Curriculum
from coconut_jax.training.train_step import compute_gradient


class Inspection(TypedDict):
    preset: str
    dtype: str
    token_ids: list[list[int]]
    texts: list[str]
    thoughts: list[int]
    scored_tokens: list[int]
    loss: float
    terms: dict[str, float]  # The loss's terms, without their weights.
    grad_norm: float


@public_api
def inspect(
    dataset: AnyDataset,
    *,
    stage: Annotated[int, Range(0, MAX_STAGE + 1)] = 0,
    preset: str = "paper",
    **flags: Any,
) -> Inspection:
    """Computes the untrained loss of a data set's first batch, unshuffled and without dropout.

    Args:
        dataset, flags: As for `train`.
        stage: The stage at which the examples are laid out.
        preset: "paper", "small" or "tiny".

    Example:
        print(coconut_jax.inspect("prosqa", stage=1, batch_size=2)["texts"][0])
    """
    with devices.use_mesh():
        run_flags = RunFlags.create(dataset, preset, flags)
        source = run_flags.open_source()
        examples = source.unsplit_examples or source.read_split("train")
        settings = run_flags.resolve(examples)
        backbone, batch = create_backbone(settings, examples), examples[: settings.batch_size]
        architecture, _, tokenizer = backbone
        curriculum = Curriculum(settings, _measure_proofs(tokenizer, examples))
        rows, scored = [], []
        for example, encoded in zip(batch, encode_examples(tokenizer, batch), strict=True):
            layout = curriculum.get_layout(stage, len(encoded.steps))
            rows.append(row := layout.build_row(tokenizer, encoded))
            scored.append(len(layout.get_generated_tokens(row)))
            require_fits_context(
                example.origin, max(map(len, layout.sequences(row))), architecture.context
            )
        model = factory.make_model(architecture, settings.dtype)
        thinker = curriculum.stages[min(stage, curriculum.last_stage)].thinker
        gradient = compute_gradient(
            model, create_initial_params(backbone, curriculum, stage), rows, thinker
        )
        return Inspection(
            preset=preset,
            dtype=settings.dtype,
            token_ids=[row.token_ids for row in rows],
            texts=[tokenizer.decode(row.token_ids) for row in rows],
            thoughts=[row.thoughts for row in rows],
            scored_tokens=scored,
            loss=float(gradient.loss),
            terms={name: float(value) for name, value in gradient.terms.items()},
            grad_norm=float(jax.jit(optax.tree.norm)(gradient.grads)),
        )


def _measure_proofs(tokenizer: Tokenizer, examples: Sequence[Example]) -> Proofs:
    """Returns the maximum step and token counts, without tokenizing the questions."""
    proofs = [Example("", steps, "") for steps in {example.steps for example in examples}]
    return Proofs.from_corpus(Corpus.from_examples(tokenizer, proofs))
