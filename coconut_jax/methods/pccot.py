"""PCCoT (Wu et al., 2025): CODI's loss, on thoughts that are refined in parallel iterations.

The thoughts start as pause tokens. With as many iterations as thoughts, they equal Coconut's.
"""

import dataclasses
import functools
from typing import Annotated, ClassVar

from coconut_jax.methods import codi
from coconut_jax.methods.catalog import PublishedResult, register
from coconut_jax.methods.pause import PauseThinker
from coconut_jax.methods.settings import MAX_THOUGHTS, Settings
from coconut_jax.methods.stage import Proofs, Stage
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.runtime.flags import Range
from coconut_jax.tokens.layout import Encoded, Row
from coconut_jax.tokens.tokenizer import Tokenizer

PAPER_RECIPE = codi.PAPER_RECIPE | {"chain_thoughts": 24, "weight_decay": 0.01, "clip_norm": 1.0}
PUBLISHED_RESULTS = {"gsm8k_aug": PublishedResult(49.5)}  # As later papers quote it.


@dataclasses.dataclass(frozen=True)
class Options(codi.Options):
    """PCCoT also has CODI's options."""

    iterations: Annotated[int, Range(0, MAX_THOUGHTS)] = 3
    """How many times all thoughts are recomputed in parallel. The options of codi apply too."""
    answer_prompt: str = "The answer is:"
    """For an imported checkpoint: the text that precedes its answer."""


@register(
    "pccot",
    options=Options,
    list_used_settings=codi.list_used_settings,
    recipes={"paper": PAPER_RECIPE, **codi.SCRATCH_RECIPES},
    published=PUBLISHED_RESULTS,
)
def build_stages(settings: Settings, max_step_count: Proofs, options: Options) -> list[Stage]:
    if options.answer_prompt != Options.answer_prompt and not settings.imported:
        raise CoconutError("--answer_prompt would have no effect on this pccot run. Drop it.")
    loss = codi.SelfDistillation(
        options.distillation_weight, options.omitted_prompt_tokens, first_layer=1
    )
    thinker = PauseThinker(loss=loss, iterations=options.iterations)
    authors_layout = functools.partial(AuthorsLayout, answer_prompt=options.answer_prompt)
    return codi.build_distillation_stages(settings, options, thinker, authors_layout)


@dataclasses.dataclass(frozen=True)
class AuthorsLayout(codi.AuthorsLayout):
    """The authors' row: `answer_prompt` is an input, and all generated text is scored."""

    answer_prompt: str = codi.ANSWER_PROMPT

    answer_mark: ClassVar[str] = ""

    def clean_question(self, text: str) -> str:
        return text

    def arrange(self, tokenizer: Tokenizer, example: Encoded) -> Row:
        row = super().arrange(tokenizer, example)
        return row._replace(suffix=row.suffix + tokenizer.encode([self.answer_prompt])[0])

    def extract_answer_text(self, text: str) -> str:
        return text

    def get_suppressed_token_ids(self, tokenizer: Tokenizer) -> tuple[int, ...]:
        return ()
