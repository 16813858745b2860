"""The settings that decide a run's result. The defaults are the paper's recipe for ProsQA.

A setting that only one method or one family of methods uses is an option in that method's file.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, get_args

from coconut_jax.runtime.errors import CoconutError
from coconut_jax.runtime.flags import MAX_SEED, Flags, Range

MAX_STAGE = 200
MAX_THOUGHTS = 1000
MAX_LOOPS = 1024
LOOP_SETTINGS = ("loops", "min_loops", "backprop_loops", "prelude_layers", "coda_layers")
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
    """A run's settings. Each field is a flag, and its docstring is the help text."""

    method: str = "coconut"
    """coconut, one of its baselines, variants and successors, or one from --method_file."""
    preset: str = "paper"
    """The preset that the other settings' defaults come from."""
    seed: Annotated[int, Range(0, MAX_SEED)] = 0
    """Seeds the initial weights, the data order, stage mixing and dropout."""
    model: str | None = "openai-community/gpt2"
    """A Hugging Face model name or a local directory."""
    init_from: str | None = None
    """A run whose weights to start from. A cot run replaces the CoT stage."""
    chat_template: bool = True
    """Put each question in the pretrained model's chat template, if it has one."""
    system_prompt: str | None = None
    """The chat template's system message. By default, the template's own, if any."""
    mean_markers: bool = False
    """Initialize new marker tokens with the mean embedding, instead of that of "<<"."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The matmuls' precision. By default, bfloat16 for a pretrained model, if the device has it."""
    width: Annotated[int | None, Range(32, 4096)] = None
    """tiny, small: the model's width, a multiple of 32."""
    layers: Annotated[int | None, Range(1, 64)] = None
    """tiny, small: the number of layers."""
    layer_order: str | None = None
    """The layer that runs at each depth, as in 0,1,0,1. Repeated layers share weights."""
    convolution_width: Annotated[int, Range(0, 16)] = 0
    """tiny, small: the size of the causal convolutions (Canon layers), or 0."""
    rotary: bool = True
    """tiny, small: use rotary position embeddings."""

    loops: Annotated[int, Range(0, MAX_LOOPS)] = 0
    """Run the layers between the prelude and the coda up to this many times. 0 adds no loop."""
    min_loops: Annotated[int | None, Range(1, MAX_LOOPS)] = None
    """Each update draws its loop count from here to `loops`. By default, two thirds of that."""
    backprop_loops: Annotated[int | None, Range(1, MAX_LOOPS)] = None
    """Backpropagate only through this many last loops. By default, through all."""
    prelude_layers: Annotated[int, Range(0, 1000)] = 0
    """The first layers, which run once before the loops."""
    coda_layers: Annotated[int, Range(0, 1000)] = 0
    """The last layers, which run once after the loops."""

    epochs: Annotated[int, Range(1, 10_000)] = 50
    """The maximum number of epochs. The last stage gets the remainder.

    The default is fitted to the data, and is shown for ProsQA.
    """
    epochs_per_stage: Annotated[int, Range(1, 1000)] = 5
    """The maximum number of epochs in each stage before the last."""
    cot_epochs: Annotated[int, Range(0, 1000)] = 0
    """Epochs of plain CoT as stage 0, or of icot_kd's teacher."""
    min_epoch_size: Annotated[int, Range(0, 10_000_000)] = 0
    """An epoch repeats the data until it has this many examples."""
    advance_at: Annotated[float | None, Range(0, 1)] = None
    """Leave a stage early at this validation accuracy, or none."""
    closing_epochs: Annotated[float | None, Range(1e-6, 10_000)] = None
    """End this many epochs after the last stage reaches advance_at, or none."""
    validations_per_epoch: Annotated[int, Range(1, 1000)] = 1
    """Evenly spaced validations and checkpoints in an epoch. A stage can end at each."""
    easy_epochs: Annotated[int, Range(0, 10_000)] = 0
    """prosqa_mixed: the number of initial epochs with smaller graphs."""
    max_stage: Annotated[int, Range(0, MAX_STAGE)] = 6
    """The last stage that adds thoughts. After it, all steps are dropped.

    The default is fitted to the data, and is shown for ProsQA.
    """
    thoughts_per_step: Annotated[int, Range(0, 100)] = 1
    """Thoughts that replace each dropped step."""
    pad_thoughts: bool = True
    """After max_stage, give short proofs the full number of thoughts."""
    backwards: bool = False
    """Replace the last steps first, instead of the first."""
    chain_thoughts: Annotated[int | None, Range(1, MAX_THOUGHTS)] = None
    """Replace all steps at once by this many thoughts."""
    all_stages: bool = False
    """Train all stages in every update, each on its next step only."""
    answer_warmup: Annotated[int, Range(0, 10**9)] = 0
    """all_stages: the updates over which the answers' weight grows from 0 to 1."""
    stage_mixing: Annotated[float, Range(0, 1)] = 0.0
    """The fraction of examples that are laid out for a random stage."""
    mix_first_stage: bool = True
    """Apply stage_mixing in stage 0 too. Without it, that stage computes no thoughts."""

    lora_rank: Annotated[int, Range(0, 4096)] = 0
    """Freeze the model, and train adapters of this rank."""
    lora_alpha: Annotated[float, Range(1e-6, 1e6)] = 32.0
    """Adapters are scaled by lora_alpha / lora_rank."""
    lora_dropout: Annotated[float, Range(0, 0.99)] = 0.1
    """The dropout rate of the adapters' inputs."""
    lora_embeddings: bool = True
    """With LoRA, also train the embeddings of the markers and <eos>."""

    batch_size: Annotated[int, Range(1, 100_000)] = 128
    """Examples in one update, over all devices."""
    balance_batches: bool = False
    """Stratify an epoch's batches by question length, so that they need less padding."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """The optimizer."""
    adamw_rate_ratio: Annotated[float, Range(0, 100)] = 0.5
    """muon: the rate of AdamW, which trains all but the matrices, over that of Muon."""
    learning_rate: Annotated[float, Range(0, 1000)] = 1e-4
    """The peak learning rate."""
    weight_decay: Annotated[float, Range(0, 1000)] = 0.01
    """Decoupled weight decay, on every parameter."""
    clip_norm: Annotated[float | None, Range(1e-12)] = None
    """Clip the gradient to this norm, or none."""
    warmup: Annotated[int, Range(0, 10**9)] = 0
    """Updates of linear warm-up at the start of each stage."""
    warmup_share: Annotated[float, Range(0, 1)] = 0.0
    """The warm-up as a fraction of all updates. The longer of the two applies."""
    cooldown: Annotated[float, Range(0, 1)] = 0.0
    """The final fraction of updates, in which the learning rate decays to 0."""
    cosine: bool = False
    """Use a cosine decay, instead of a linear one."""
    reset_optimizer: Literal["epoch", "stage", "never"] = "epoch"
    """When the optimizer's state is reset."""

    max_new_tokens: Annotated[int, Range(1, 32_768)] = 128
    """The decoding limit. It grows to fit the longest proof."""
    eval_examples: Annotated[int | None, Range(1)] = None
    """Score only this many examples of a split."""
    recipe: Literal["prosqa", "gsm8k", "multiplication"] = "prosqa"
    """paper: the task whose recipe is used. By default, it is inferred from the data."""

    _: dataclasses.KW_ONLY  # The following fields are not flags.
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


RECIPES: tuple[str, ...] = get_args(Settings.get_types()["recipe"])
