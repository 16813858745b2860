"""`generate`: the reply to one question."""

from pathlib import Path

from coconut_jax.inference.reasoner import TokenProbability
from coconut_jax.run.model import load
from coconut_jax.run.results import ModelInfo
from coconut_jax.runtime.public import public_api


class GenerationResult(ModelInfo):
    text: str
    answer: str
    thoughts: list[list[TokenProbability]]
    new_tokens: int
    samples: list[str]  # After a vote, each sample's answer.
    notes: list[str]


@public_api
def generate(
    workdir: str | Path,
    question: str,
    *,
    thoughts: int | None = None,
    samples: int | None = None,
    temperature: float | None = None,
    sampler: str | None = None,
    seed: int = 0,
    soft_tokens: int | None = None,
    loops: int | None = None,
) -> GenerationResult:
    """Answers one question, with each thought's most likely tokens.

    In Python, `load` answers many questions faster.

    Args:
        workdir: The run directory.
        question: The question to answer.
        thoughts: The number of thoughts. By default, the checkpoint's own.
        samples, temperature, sampler, seed, soft_tokens: As for `Model.ask`.
        loops: As for `evaluate`.

    Example:
        print(coconut_jax.generate("runs/first", "Is Tom a lempus or scrompus?")["answer"])
    """
    model = load(workdir)
    (reply,) = model.ask(
        [question],
        thoughts=thoughts,
        samples=samples,
        temperature=temperature,
        sampler=sampler,
        seed=seed,
        soft_tokens=soft_tokens,
        loops=loops,
    )
    return GenerationResult(
        text=reply.text,
        answer=reply.answer,
        thoughts=reply.thoughts,
        new_tokens=reply.new_tokens,
        samples=list(reply.samples),
        **model.describe(),
        notes=model.list_notes([question], thoughts),
    )
