"""The settings that decide a run's result. The defaults are the paper's recipe for ProsQA.

A setting that only one method or one family of methods uses is an option in that method's file.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from coconut_jax.runtime.errors import CoconutError
from coconut_jax.runtime.flags import MAX_SEED, Flags, define_flag

RECIPES = ("prosqa", "gsm8k", "multiplication")
MAX_STAGE = 200
MAX_THOUGHTS = 1000
SOURCE_RUN_KEY = "policy"  # The name of `Settings.source_run` in config.json.
# Some presets enable these, and the value None disables them.
NULLABLE_SETTINGS = ("advance_at", "closing_epochs", "clip_norm")
# These settings decide when a curriculum stage ends, and which other levels it mixes in.
SCHEDULE_SETTINGS = frozenset({"epochs_per_stage", "advance_at", "stage_mixing", "mix_first_stage"})
# Each of these replaces the paper's curriculum by another.
VARIANT_SETTINGS = ("backwards", "chain_thoughts", "all_stages")
# These settings affect only a method's stages, so some methods do not use them.
CURRICULUM_SETTINGS = SCHEDULE_SETTINGS.union(
    VARIANT_SETTINGS,
    ("cot_epochs", "closing_epochs", "max_stage", "thoughts_per_step", "pad_thoughts"),
    ("reset_optimizer", "answer_warmup"),
)


class SourceRun(NamedTuple):
    """What a run keeps of the run that it continues.

    These values rebuild that run's layout and thinker, even after its directory is deleted.
    """

    settings: "Settings"
    stage: int  # The stage of its checkpoint.
    longest_proof: int  # In steps.
    longest_reasoning: int  # In tokens.


@dataclasses.dataclass(frozen=True)
class Settings(Flags):
    """A run's settings. `train --help` describes those that are flags."""

    method: str = define_flag(
        "coconut, or one of its baselines, variants and successors.", "coconut"
    )
    preset: str = define_flag("paper, small or tiny.", "paper")
    seed: int = define_flag(
        "Seeds the initial weights, the data order, stage mixing and dropout.", 0, high=MAX_SEED
    )
    model: str | None = define_flag(
        "A Hugging Face model name or a local directory.", "openai-community/gpt2"
    )
    init_from: str | None = define_flag(
        "A run whose weights to start from. A cot run replaces the CoT stage.", None
    )
    mean_markers: bool = define_flag(
        'Initialize new marker tokens with the mean embedding, instead of that of "<<".', False
    )
    dtype: str = define_flag(
        "The precision of matmuls.", "float32", choices=("float32", "bfloat16")
    )
    width: int | None = define_flag(
        "tiny, small: the model's width, a multiple of 32.", None, 32, 4096
    )
    layers: int | None = define_flag("tiny, small: the number of layers.", None, 2, 64)
    layer_order: str | None = define_flag(
        "The layer that runs at each depth, as in 0,1,0,1. Repeated layers share weights.", None
    )
    convolution_width: int = define_flag(
        "tiny, small: the size of the causal convolutions (Canon layers), or 0.", 0, high=16
    )

    epochs: int = define_flag(
        "The maximum number of epochs. The last stage gets the remainder.", 50, 1, 10_000
    )
    epochs_per_stage: int = define_flag(
        "The maximum number of epochs in each stage before the last.", 5, 1, 1000
    )
    cot_epochs: int = define_flag(
        "Epochs of plain CoT as stage 0, or of icot_kd's teacher.", 0, high=1000
    )
    min_epoch_size: int = define_flag(
        "An epoch repeats the data until it has this many examples.", 0, high=10_000_000
    )
    advance_at: float | None = define_flag(
        "Leave a stage early at this validation accuracy, or none.", None, high=1
    )
    closing_epochs: float | None = define_flag(
        "End this many epochs after the last stage reaches advance_at, or none.", None, 1e-6, 10_000
    )
    validations_per_epoch: int = define_flag(
        "Evenly spaced validations and checkpoints in an epoch. A stage can end at each.",
        1,
        1,
        1000,
    )
    easy_epochs: int = define_flag(
        "prosqa_mixed: the number of initial epochs with smaller graphs.", 0, high=10_000
    )
    max_stage: int = define_flag(
        "The last stage that adds thoughts. After it, all steps are dropped.", 6, high=MAX_STAGE
    )
    thoughts_per_step: int = define_flag("Thoughts that replace each dropped step.", 1, high=100)
    pad_thoughts: bool = define_flag(
        "After max_stage, give short proofs the full number of thoughts.", True
    )
    backwards: bool = define_flag("Replace the last steps first, instead of the first.", False)
    chain_thoughts: int | None = define_flag(
        "Replace all steps at once by this many thoughts.", None, 1, MAX_THOUGHTS
    )
    all_stages: bool = define_flag(
        "Train all stages in every update, each on its next step only.", False
    )
    answer_warmup: int = define_flag(
        "all_stages: the updates over which the answers' weight grows from 0 to 1.", 0, high=10**9
    )
    stage_mixing: float = define_flag(
        "The fraction of examples that are laid out for a random stage.", 0.0, high=1
    )
    mix_first_stage: bool = define_flag(
        "Apply stage_mixing in stage 0 too. Without it, that stage computes no thoughts.", True
    )

    lora_rank: int = define_flag("Freeze the model, and train adapters of this rank.", 0, high=4096)
    lora_alpha: float = define_flag(
        "Adapters are scaled by lora_alpha / lora_rank.", 32.0, 1e-6, 1e6
    )
    lora_dropout: float = define_flag("The dropout rate of the adapters' inputs.", 0.1, high=0.99)
    lora_embeddings: bool = define_flag(
        "With LoRA, also train the embeddings of the markers and <eos>.", True
    )

    batch_size: int = define_flag("Examples in one update, over all devices.", 128, 1, 100_000)
    balance_batches: bool = define_flag(
        "Stratify an epoch's batches by question length, so that they need less padding.", False
    )
    optimizer: str = define_flag("The optimizer.", "adamw", choices=("adamw", "muon"))
    adamw_rate_ratio: float = define_flag(
        "muon: the rate of AdamW, which trains all but the matrices, over that of Muon.",
        0.5,
        high=100,
    )
    learning_rate: float = define_flag("The peak learning rate.", 1e-4, high=1000)
    weight_decay: float = define_flag(
        "Decoupled weight decay, on every parameter.", 0.01, high=1000
    )
    clip_norm: float | None = define_flag("Clip the gradient to this norm, or none.", None, 1e-12)
    warmup: int = define_flag(
        "Updates of linear warm-up at the start of each stage.", 0, high=10**9
    )
    warmup_share: float = define_flag(
        "The warm-up as a fraction of all updates. The longer of the two applies.", 0.0, high=1
    )
    cooldown: float = define_flag(
        "The final fraction of updates, in which the learning rate decays to 0.", 0.0, high=1
    )
    cosine: bool = define_flag("Use a cosine decay, instead of a linear one.", False)
    reset_optimizer: str = define_flag(
        "When the optimizer's state is reset.", "epoch", choices=("epoch", "stage", "never")
    )

    max_new_tokens: int = define_flag(
        "The decoding limit. It grows to fit the longest proof.", 128, 1, 32_768
    )
    eval_examples: int | None = define_flag("Score only this many examples of a split.", None, 1)
    recipe: str = define_flag("paper: the task whose recipe is used.", "prosqa", choices=RECIPES)

    toy_data: bool = False  # Whether generated data sets are the small toy versions.
    imported: bool = False  # Whether the weights came from `import`, and not from training.
    source_run: SourceRun | None = None  # Set if the method continues a run.
    # The values of the method's own options, by name.
    options: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.all_stages and self.backwards:
            raise CoconutError("With --backwards, stages share no thoughts. Drop --all_stages.")
        if self.convolution_width == 1:
            raise CoconutError("--convolution_width should be 0 or at least 2.")
        if self.width and self.width % 32:
            raise CoconutError(f"--width should be a multiple of 32, not {self.width}.")

    def to_dict(self) -> dict[str, Any]:
        """Returns the settings that are flags, and the method's options, in one dictionary."""
        return {name: getattr(self, name) for name in self.get_names()} | self.options

    def to_record(self) -> dict[str, Any]:
        """Returns the entries "settings" and "properties" of config.json."""
        properties: dict[str, Any] = {"toy_data": self.toy_data, "imported": self.imported}
        if source := self.source_run:
            properties[SOURCE_RUN_KEY] = source._asdict() | source.settings.to_record()
        return {"settings": self.to_dict(), "properties": properties}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Settings":
        """The inverse of `to_record`."""
        properties = dict(record["properties"])
        if source := properties.pop(SOURCE_RUN_KEY, None):
            sizes = (source[name] for name in SourceRun._fields[1:])
            properties["source_run"] = SourceRun(cls.from_record(source), *sizes)
        return cls(**properties).update(record["settings"])

    def update(self, values: dict[str, Any]) -> "Settings":
        """Returns a copy with `values`. Names that are not fields are the method's options."""
        fields = {name: value for name, value in values.items() if name in vars(self)}
        options = {name: value for name, value in values.items() if name not in fields}
        return dataclasses.replace(self, **fields, options=self.options | options)

    @property
    def thinker_settings(self) -> "Settings":
        """The settings that define the thinker and its layout: those of any `source_run`."""
        return self.source_run.settings if self.source_run else self

    @property
    def total_thoughts(self) -> int:
        """The number of thoughts of a method that has no curriculum."""
        return self.chain_thoughts or self.max_stage * self.thoughts_per_step

    def count_passes(self, example_count: int) -> int:
        """Returns how many passes over `example_count` examples make one epoch."""
        return max(1, math.ceil(self.min_epoch_size / example_count))
