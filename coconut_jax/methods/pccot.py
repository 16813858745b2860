"""PCCoT (Wu et al., 2025): CODI's loss, on thoughts that are refined in parallel iterations.

The thoughts start as pause tokens. With as many iterations as thoughts, they equal Coconut's.
"""

import dataclasses
import functools
from typing import ClassVar

from coconut_jax.methods import codi
from coconut_jax.methods.catalog import PublishedResult, register
from coconut_jax.methods.pause import embed_pauses
from coconut_jax.methods.settings import MAX_THOUGHTS, Settings
from coconut_jax.methods.stage import Proofs, Stage
from coconut_jax.model.transformer import Params, Transformer
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.runtime.flags import require_in_range
from coconut_jax.thinking.context import ExampleSeeds, Patch
from coconut_jax.thinking.parallel import think_in_parallel
from coconut_jax.thinking.rollout import Rollout
from coconut_jax.thinking.thinker import Thinker
from coconut_jax.tokens.batching import Prompt
from coconut_jax.tokens.layout import Encoded, Row
from coconut_jax.tokens.tokenizer import Tokenizer

PAPER_RECIPE = codi.PAPER_RECIPE | {"chain_thoughts": 24, "weight_decay": 0.01, "clip_norm": 1.0}
PUBLISHED_RESULTS = {"gsm8k_aug": PublishedResult(49.5)}  # As later papers quote it.


@dataclasses.dataclass(frozen=True)
class Options(codi.Options):
    """PCCoT also has CODI's options."""

    iterations: int = 3
    """How many times all thoughts are recomputed in parallel. The options of codi apply too."""
    answer_prompt: str = "The answer is:"
    """For an imported checkpoint: the text that precedes its answer."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_in_range("iterations", self.iterations, 0, MAX_THOUGHTS)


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
    thinker = ParallelThinker(loss=loss, iterations=options.iterations)
    authors_layout = functools.partial(AuthorsLayout, answer_prompt=options.answer_prompt)
    return codi.build_distillation_stages(settings, options, thinker, authors_layout)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ParallelThinker(Thinker):
    iterations: int

    is_plain_without_thoughts = True

    @property
    def feeds_back(self) -> bool:  # type: ignore[override]  # Here it depends on a field.
        return self.iterations > 0

    def think(
        self,
        model: Transformer,
        params: Params,
        prompt: Prompt,
        seeds: ExampleSeeds = None,
        patch: Patch | None = None,
    ) -> Rollout:
        model = model.with_params(self.get_backbone_params(params))
        pauses = embed_pauses(model, prompt)
        return think_in_parallel(model, prompt, pauses, seeds, patch, self.iterations)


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
