"""A trained model and the examples that it is analysed on."""

import dataclasses
import functools

from coconut_jax.data.example import Example
from coconut_jax.data.tasks.question_graph import QuestionGraph, parse_question_graphs
from coconut_jax.inference.batches import Batching
from coconut_jax.inference.reasoner import Evaluation, Reasoner
from coconut_jax.inference.scoring import choose_scorer
from coconut_jax.methods.settings import Settings
from coconut_jax.model.weights import scratch
from coconut_jax.model.weights.backbone import load_backbone
from coconut_jax.run.initialization import (
    configure_backbone,
    create_untrained_params,
    remove_configuration,
)
from coconut_jax.run.model import Model
from coconut_jax.runtime.errors import CoconutError

# The thought count sweep exceeds the run's own count by the thoughts of this many reasoning steps.
EXTRA_STEP_COUNT = 2


@dataclasses.dataclass(frozen=True)
class AnalyzedRun:
    """The inputs that all analyses of one run share. Derived values are computed once."""

    model: Model
    dataset: str
    examples: list[Example]

    @property
    def supervised_settings(self) -> Settings:
        """The settings that laid out the thoughts."""
        return self.model.config.settings.thinker_settings

    @property
    def thoughts_per_step(self) -> int:
        """The number of thoughts for each hop of a proof. It is 1 under `chain_thoughts`."""
        settings = self.supervised_settings
        return 1 if settings.chain_thoughts else max(settings.thoughts_per_step, 1)

    @functools.cached_property
    def max_thought_count(self) -> int:
        """The largest thought count that any analysis evaluates."""
        default_count = self.model.create_reasoner().layout.thoughts
        extra_count = EXTRA_STEP_COUNT * self.thoughts_per_step
        return default_count + extra_count if default_count else 0

    @functools.cached_property
    def reasoner(self) -> Reasoner:
        batching = Batching(min_thought_count=self.max_thought_count)
        reasoner = self.model.create_reasoner(batching=batching)
        return dataclasses.replace(reasoner, scorer=choose_scorer(self.dataset))

    @property
    def thought_count(self) -> int:
        return self.reasoner.layout.thoughts

    @functools.cached_property
    def baseline(self) -> Evaluation:
        """The evaluation of `examples` without any intervention."""
        return self.reasoner.evaluate(self.examples)

    @property
    def untrained_label(self) -> str:
        """The report's label for the weights of `create_untrained_reasoner`.

        A run with `init_from` did not start from those weights, so they are not called "untrained".
        """
        settings = self.model.config.settings
        if not settings.init_from:
            return "untrained"
        return "the pretrained base model" if settings.model else "random weights"

    def create_untrained_reasoner(self) -> Reasoner | None:
        """Returns `reasoner` with the initial weights that a new run of this model would have.

        Returns None if the pretrained weights cannot be loaded, or have another architecture.
        """
        config, thinker = self.model.config, self.model.thinker
        settings, tokenizer = config.settings, self.model.tokenizer
        try:
            if settings.model:
                backbone = load_backbone(settings.model, mean_markers=settings.mean_markers)
            else:
                architecture = remove_configuration(config.architecture)
                backbone = scratch.sample_backbone(architecture, tokenizer, settings.seed)
        except CoconutError:
            return None
        backbone = configure_backbone(backbone._replace(tokenizer=tokenizer), settings)
        if backbone.architecture != config.architecture:
            return None
        params = create_untrained_params(backbone, thinker, settings.seed)
        return dataclasses.replace(self.reasoner, params=thinker.select_inference_params(params))

    @functools.cached_property
    def question_graphs(self) -> list[QuestionGraph] | None:
        """The graph of each example, or None unless all are ProsQA-style questions."""
        return parse_question_graphs(self.examples)
