"""Implicit CoT by distillation (Deng et al., 2023): reasoning across layers, at one position.

A teacher generates its steps. A student learns to answer from one teacher state for each layer, and
an emulator to predict those states from the question. Then both are fine-tuned end to end.
"""

import dataclasses
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from coconut_jax.methods.catalog import PublishedResult, register
from coconut_jax.methods.cot import create_cot_stage
from coconut_jax.methods.icot_si import SeparatedLayout
from coconut_jax.methods.settings import Settings
from coconut_jax.methods.stage import Proofs, Stage
from coconut_jax.model.architecture import Architecture
from coconut_jax.model.dropout import fold_in_optional
from coconut_jax.model.ops.matmul import einsum, get_precision
from coconut_jax.model.transformer import Params, Transformer
from coconut_jax.thinking.context import ExampleSeeds, HiddenState, Patch
from coconut_jax.thinking.rollout import Rollout, read_text, think
from coconut_jax.thinking.thinker import (
    Lesson,
    Loss,
    Term,
    Terms,
    Thinker,
    compute_token_losses,
    text_loss,
)
from coconut_jax.tokens.batching import Batch, Prompt
from coconut_jax.tokens.layout import Encoded, Layout, Row, concatenate_tokens
from coconut_jax.tokens.tokenizer import Tokenizer

States = Float[Array, "batch layer width"]

# The parameters that each phase trains.
PHASES = {
    "teacher": ("teacher",),
    "student": ("student", "adapters"),
    "emulator": ("emulator", "predictor"),
    "coupling": ("student", "adapters", "emulator", "predictor"),
}
# From Deng et al., 2023.
PUBLISHED_RESULTS = {
    "multiplication_4": PublishedResult(96.6),
    "multiplication_5": PublishedResult(9.5),
}


@register(
    "icot_kd",
    list_used_settings=lambda settings: ("cot_epochs",),
    recipes={"paper/multiplication": {"epochs": 121}},
    published=PUBLISHED_RESULTS,
)
def build_stages(settings: Settings, max_step_count: Proofs) -> list[Stage]:
    """Returns a stage for each of `PHASES`.

    A teacher from `init_from` keeps its layout, which has a newline instead of the <eos> separator.
    """
    teacher_epochs = settings.cot_epochs or max(settings.epochs // 4, 1)
    other_epochs = max((settings.epochs - teacher_epochs) // 3, 1)
    teacher_layout = Layout() if settings.init_from else SeparatedLayout()
    student_layout = StudentLayout(separated=not settings.init_from)

    def create_stage(phase: str, loss: Loss) -> Stage:
        thinker = DistillationThinker(phase=phase, loss=loss)
        return Stage(lambda *_: student_layout, thinker, other_epochs, resets="stage")

    return [
        create_cot_stage(teacher_epochs, DistillationThinker(phase="teacher"), teacher_layout),
        create_stage("student", compute_student_loss),
        create_stage("emulator", compute_emulator_loss),
        create_stage("coupling", text_loss),
    ]


@dataclasses.dataclass(frozen=True)
class StudentLayout(Layout):
    """The answer follows the question. The steps are a view, which only the teacher reads."""

    separated: bool = True

    def arrange(self, tokenizer: Tokenizer, example: Encoded) -> Row:
        separator = [tokenizer.eos] if self.separated else []
        views = {"steps": concatenate_tokens(example.steps) + separator}
        return Row(example.question + separator, 0, [], example.answer, tokenizer.latent, views)


class Mlp(nn.Module):
    @nn.compact
    def __call__(self, x: HiddenState) -> HiddenState:
        inner = nn.relu(nn.Dense(4 * x.shape[-1], precision=get_precision("float32"))(x))
        return nn.Dense(x.shape[-1], precision=get_precision("float32"))(inner)


class Adapters(nn.Module):
    """Maps each teacher state to the student's input at that layer."""

    @nn.compact
    def __call__(self, states: States) -> States:
        return jnp.stack([Mlp()(state) for state in states.swapaxes(0, 1)], axis=1)


class Predictor(nn.Module):
    """The emulator's layers besides its backbone: an LSTM over depth, with self-attention."""

    layers: int
    width: int

    def setup(self) -> None:
        self.mlps = [Mlp() for _ in range(self.layers)]
        self.lstm = nn.LSTMCell(self.width)
        self.query, self.key, self.out = (
            nn.Dense(self.width, precision=get_precision("float32")) for _ in range(3)
        )

    def __call__(
        self, layer: int, state: HiddenState, memory: "Memory"
    ) -> tuple[HiddenState, HiddenState, "Memory"]:
        """Returns the predicted teacher state, the separator's new state, and the new memory."""
        prediction = self.mlps[layer](state)
        carry, output = self.lstm(memory.carry, prediction + memory.context)
        context = memory.context
        if memory.keys:
            keys = jnp.stack(memory.keys, axis=1)
            scores = einsum("bd,bld->bl", self.query(output), keys) * self.width**-0.5
            context = einsum("bl,bld->bd", nn.softmax(scores), keys)
        replacement = self.out(jnp.concatenate([output, context], axis=-1))
        return prediction, replacement, Memory(carry, context, (*memory.keys, self.key(output)))

    def use_all_params(self, states: States) -> None:
        """Runs every layer, so that `init` creates all parameters."""
        memory = Memory.create_zeros(states[:, 0])
        for layer in range(self.layers):
            _, _, memory = self(layer, states[:, layer], memory)


@dataclasses.dataclass(frozen=True)
class Memory:
    carry: tuple[HiddenState, HiddenState]
    context: HiddenState
    keys: tuple[HiddenState, ...]

    @classmethod
    def create_zeros(cls, template: HiddenState) -> "Memory":
        zeros = jnp.zeros_like(template)
        return cls((zeros, zeros), zeros, ())


def compute_teacher_states(teacher: Transformer, batch: Batch) -> States:
    """Returns layer l's input at the l-th of evenly spaced positions within the steps."""
    last_layer, steps, states = max(teacher.architecture.depth - 1, 1), batch.view("steps"), []

    def collect_state(layer: int, x: Array) -> Array:
        index = jnp.round(layer * steps.length / last_layer).astype(int)
        states.append(jnp.take_along_axis(x, index[:, None, None], axis=1))
        return x

    read_text(
        teacher, think(teacher, batch.prompt)._replace(layer_hook=collect_state), steps.tokens
    )
    return jax.nn.standardize(jnp.concatenate(states, axis=1))


def emulate_states(
    model: Transformer, params: Params, prompt: Prompt, seeds: ExampleSeeds
) -> States:
    architecture, emulator = model.architecture, model.with_params(params["emulator"])
    predictor = Predictor(architecture.depth, architecture.width).bind(
        {"params": params["predictor"]}
    )
    seeds = fold_in_optional(seeds, 0)  # So that its dropout masks differ from the student's.
    rollout = think(emulator, prompt, seeds)
    predictions, memory = [], Memory.create_zeros(rollout.inputs[:, 0])

    def predict_state(layer: int, x: Array) -> Array:
        nonlocal memory
        prediction, replacement, memory = predictor(layer, x[:, 0], memory)
        predictions.append(prediction)
        return replacement[:, None]

    read_text(emulator, rollout._replace(layer_hook=predict_state), prompt.question[:, :0], seeds)
    return jnp.stack(predictions, axis=1)


def create_student_rollout(
    model: Transformer, params: Params, prompt: Prompt, seeds: ExampleSeeds, states: States
) -> Rollout:
    inputs: Array = Adapters().bind({"params": params["adapters"]})(states)
    rollout = think(model.with_params(params["student"]), prompt, seeds)
    return rollout._replace(layer_hook=lambda layer, x: x.at[:, 0].set(inputs[:, layer]))


def compute_student_loss(lesson: Lesson) -> Terms:
    """Returns the answer's cross-entropy when the student receives the teacher's own states."""
    model, params, batch = lesson.model, lesson.params, lesson.batch
    states = compute_teacher_states(model.with_params(params["teacher"]), batch)
    rollout = create_student_rollout(model, params, batch.prompt, lesson.seeds, states)
    losses = compute_token_losses(lesson.backbone, rollout, batch, lesson.seeds)
    return {"text": Term(losses.sum() / lesson.totals.tokens)}


def compute_emulator_loss(lesson: Lesson) -> Terms:
    model, params, batch = lesson.model, lesson.params, lesson.batch
    states = compute_teacher_states(model.with_params(params["teacher"]), batch)
    errors = jnp.square(emulate_states(model, params, batch.prompt, lesson.seeds) - states)
    return {"states": Term(errors.mean((1, 2)).sum(where=batch.real) / lesson.totals.examples)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DistillationThinker(Thinker):
    phase: str

    backbone_count: ClassVar[int] = 2

    @property
    def _generator_name(self) -> str:
        return "teacher" if self.phase == "teacher" else "student"

    @property
    def is_plain_without_thoughts(self) -> bool:
        return self.phase == "teacher"

    def initial_params(self, architecture: Architecture, backbone: Params, key: Array) -> Params:
        layers, width = architecture.depth, architecture.width
        states, keys = jnp.zeros((1, layers, width)), jax.random.split(key)
        predictor_variables = Predictor(layers, width).init(
            keys[1], states, method="use_all_params"
        )
        return dict.fromkeys(("teacher", "student", "emulator"), backbone) | {
            "adapters": Adapters().init(keys[0], states)["params"],
            "predictor": predictor_variables["params"],
        }

    def get_backbone_params(self, params: Params) -> Params:
        return params[self._generator_name]

    def with_backbone(self, params: Params, backbone: Params) -> Params:
        return params | {self._generator_name: backbone}

    def trained(self, params: Params) -> Params:
        return {name: params[name] for name in PHASES[self.phase]}

    def select_inference_params(self, params: Params) -> Params:
        names = PHASES["teacher" if self.phase == "teacher" else "coupling"]
        return {name: params[name] for name in names}

    def think(
        self,
        model: Transformer,
        params: Params,
        prompt: Prompt,
        seeds: ExampleSeeds = None,
        patch: Patch | None = None,
    ) -> Rollout:
        """After the teacher's phase, the emulator predicts its states from the question alone."""
        if self.phase == "teacher":
            return think(model.with_params(params["teacher"]), prompt, seeds)
        states = emulate_states(model, params, prompt, seeds)
        return create_student_rollout(model, params, prompt, seeds, states)
