"""The content of a run's config.json."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from coconut_jax.data.options import DataOptions
from coconut_jax.data.tasks.named import get_dataset_title
from coconut_jax.inference.batches import Batching
from coconut_jax.inference.reasoner import Reasoner
from coconut_jax.inference.scoring import choose_scorer
from coconut_jax.methods.settings import Settings
from coconut_jax.methods.stage import Proofs
from coconut_jax.model.architecture import Architecture
from coconut_jax.model.transformer import Params, Transformer
from coconut_jax.run.results import Results
from coconut_jax.runtime import devices
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.tokens.tokenizer import Tokenizer
from coconut_jax.training import memory
from coconut_jax.training.curriculum import Curriculum


@dataclasses.dataclass(frozen=True)
class Config:
    """A run's settings, and what was derived from them and from its data when it began.

    Attributes:
        dataset: The data's name or path.
        generated: Whether the data come from one of our generators.
        fingerprints: A digest of each split's examples.
        longest_proof: The largest number of steps in a training example.
        longest_reasoning: The largest number of tokens in a training example's steps.
        decode_limit: The maximum number of generated tokens.
        epoch_updates: The number of updates in an epoch.
        first_epochs: The original `epochs`, if the run was extended.
        explicit_settings: The names of the settings and options that flags have set.
        vocabulary_digest: A digest of the tokenizer's vocabulary and chat format, if it is known.
        code_digests: The result of `compute_code_digests`.
        metadata_fingerprint: A digest of the training examples' graphs and extra fields, if a
            user's function can read them.
    """

    settings: Settings
    architecture: Architecture
    dataset: str
    data_options: DataOptions
    generated: bool
    fingerprints: dict[str, str]
    longest_proof: int
    longest_reasoning: int
    decode_limit: int
    epoch_updates: int
    first_epochs: int | None = None
    explicit_settings: Sequence[str] = ()
    vocabulary_digest: str | None = None
    code_digests: dict[str, str | None] = dataclasses.field(default_factory=dict)
    metadata_fingerprint: str | None = None

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Config":
        """The inverse of `to_record`. Other entries of `record` are ignored."""
        names = {field.name for field in dataclasses.fields(cls)}
        values = {name: value for name, value in record.items() if name in names}
        values["settings"] = Settings.from_record(record)
        values["architecture"] = Architecture(**record["architecture"])
        values["data_options"] = DataOptions(**record["data_options"])
        return cls(**values)

    def to_record(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | self.settings.to_record()

    @functools.cached_property
    def curriculum(self) -> Curriculum:
        max_step_count = Proofs(self.longest_proof, self.longest_reasoning)
        return Curriculum(self.settings, max_step_count, self.epoch_updates, self.first_epochs)

    def create_reasoner(
        self,
        stage: int,
        model: Transformer,
        params: Params,
        tokenizer: Tokenizer,
        batching: Batching,
    ) -> Reasoner:
        layout = self.curriculum.get_evaluation_layout(stage)
        return Reasoner(
            model,
            params,
            tokenizer,
            layout,
            self.decode_limit,
            self.curriculum.stages[stage].thinker,
            choose_scorer(self.dataset),
            generates_prefix=layout.generates_prefix(self.longest_proof),
            batching=batching,
        )

    def shard_state_if_large(self, mesh: str | None) -> contextlib.AbstractContextManager[Any]:
        """Returns a context whose mesh fits the train state. `mesh` is the value of `--mesh`."""
        size = memory.estimate_state_bytes(self.architecture, self.curriculum.stages[0].thinker)
        return devices.shard_if_large(size, mesh)

    def is_finished(self, results: Results) -> bool:
        """Returns whether `results` are final. They are not if the run has since been extended."""
        curriculum = self.curriculum
        may_be_final = curriculum.may_end_early or results["steps"] == curriculum.total_updates
        return results["complete"] and may_be_final

    @property
    def title(self) -> str:
        """The name of the run's data in reports."""
        return get_dataset_title(self.dataset, self.settings.toy_data, self.data_options)

    def require_same_run(
        self,
        settings: Settings,
        fingerprints: Mapping[str, str],
        metadata_fingerprint: str | None,
        path: object,
    ) -> None:
        """Refuses to resume the run at `path` with other `settings` or data.

        `settings` may have more epochs. Data are compared by content, so they may have moved.
        """
        old = self.settings.to_dict()
        new = settings.to_dict() | {"epochs": min(settings.epochs, self.settings.epochs)}
        names = [name for name in new if old.get(name) != new[name]]
        # Another preset or method changes many other settings.
        names = [name for name in ("preset", "method") if name in names] or names
        changes = [f"--{name} was {old.get(name)}, now {new[name]}" for name in names]
        splits = [
            split for split in fingerprints if fingerprints[split] != self.fingerprints.get(split)
        ]
        if splits and "preset" not in names:
            changes.append(
                f"--dataset was {self.dataset}, with other {' and '.join(splits)} data (the data "
                "have changed, or are now read differently)"
            )
        elif not changes and self.metadata_fingerprint not in (None, metadata_fingerprint):
            changes.append(
                f"--dataset was {self.dataset}, with other values in the extra fields, which "
                "--reward can read"
            )
        if changes:
            raise CoconutError(
                f"{path} holds a different run: {'; '.join(changes)}.\n"
                f"Resume it as it was, or pass --init_from={path} with another --workdir to keep "
                "its weights."
            )
