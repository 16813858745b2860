"""CoLaR (Tan et al., 2025): each thought compresses r tokens, and a Gaussian head samples it.

    question  r "\\n"  <bot>  thoughts  <eot>  "### " answer  <eos>

In training, a thought is the scaled sum of the embeddings of r consecutive step tokens, so one
parallel pass suffices. In decoding, the head's samples are fed back until the model predicts <eot>.
"""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from coconut_jax.methods.catalog import register
from coconut_jax.methods.cot import create_cot_stage
from coconut_jax.methods.settings import MAX_THOUGHTS, Settings
from coconut_jax.methods.stage import Elapsed, Proofs, Stage
from coconut_jax.model.architecture import Architecture
from coconut_jax.model.dropout import draw_normal, draw_uniform, fold_in
from coconut_jax.model.ops.matmul import einsum
from coconut_jax.model.ops.packing import find_packed_indices
from coconut_jax.model.transformer import Params, Transformer
from coconut_jax.runtime.flags import Range, require_in_range
from coconut_jax.thinking.context import ExampleSeeds, HiddenState, Slot, Thoughts
from coconut_jax.thinking.parallel import think_in_parallel
from coconut_jax.thinking.rollout import Rollout, read_text
from coconut_jax.thinking.thinker import (
    Lesson,
    Term,
    Terms,
    Thinker,
    compute_cross_entropy,
    replace_loss,
    text_loss,
)
from coconut_jax.tokens.batching import Prompt, View
from coconut_jax.tokens.corpus import PerExample
from coconut_jax.tokens.layout import Encoded, Layout, Row, concatenate_tokens
from coconut_jax.tokens.tokenizer import Tokenizer

# Indices that separate the loss's random draws from each other, and from the dropout masks.
LABEL_STREAM, NOISE_STREAM = 2**30 + 1, 2**30 + 2

# The authors start from a CoT model, which the first `cot_epochs` produce.
PAPER_RECIPE = {
    "lora_rank": 128,
    "lora_dropout": 0.0,
    "batch_size": 256,
    "cot_epochs": 6,
    "epochs": 56,
}
SCRATCH_RECIPE = {"head_width": 128, "compression": 2}


@dataclasses.dataclass(frozen=True)
class Options:
    max_compression: Annotated[int, Range(1, 9)] = 5
    """Each training example draws its tokens per thought from 1 to this number."""
    compression: int | None = None
    """The tokens per thought at evaluation: max_compression, or 2 under tiny and small."""
    max_thoughts: Annotated[int, Range(1, MAX_THOUGHTS)] = 64
    """The thought limit at evaluation."""
    head_width: Annotated[int, Range(2, 65_536)] = 2048
    """The hidden size of the Gaussian head. Under tiny and small, the default is 128."""
    thought_loss: Literal["mse", "nll"] = "mse"
    """mse shrinks the head's variance. nll keeps it, so that samples differ."""
    nll_beta: Annotated[float, Range(0, 1)] = 1.0
    """nll weights each dimension by (2 * variance) ** nll_beta. With 0, it is the authors' loss."""

    def __post_init__(self) -> None:
        if self.compression is None:
            object.__setattr__(self, "compression", self.max_compression)
        require_in_range("compression", self.compression, 1, self.max_compression)


@register(
    "colar",
    options=Options,
    list_used_settings=lambda settings: ("cot_epochs",),
    recipes={"paper": PAPER_RECIPE, "tiny": SCRATCH_RECIPE, "small": SCRATCH_RECIPE},
)
def build_stages(settings: Settings, max_step_count: Proofs, options: Options) -> list[Stage]:
    """Returns the stage of compressed thoughts, after one of plain CoT with `cot_epochs`."""
    thinker = GaussianThinker(
        loss=CompressionLoss(options.thought_loss, options.nll_beta), head_width=options.head_width
    )
    # No chain in training has more thoughts than its steps have tokens.
    thought_limit = min(options.max_thoughts, max(max_step_count.tokens, 1))

    def create_layout(level: int, steps: int) -> Layout:
        assert options.compression
        return CompressedLayout(steps, thought_limit, True, compression=options.compression)

    stage = RandomCompressionStage(
        create_layout, thinker, resets="stage", max_compression=options.max_compression
    )
    if not settings.cot_epochs:
        return [stage]
    return [create_cot_stage(settings.cot_epochs, replace_loss(thinker, text_loss)), stage]


@dataclasses.dataclass(frozen=True)
class CompressedLayout(Layout):
    """States `compression` after the question. The loss makes thoughts from the view "steps"."""

    compression: int = 1

    def arrange(self, tokenizer: Tokenizer, example: Encoded) -> Row:
        statement = tokenizer.encode([f"{self.compression}\n"])[0]
        prompt = [*example.question, *statement, tokenizer.start]
        steps = concatenate_tokens(example.steps)
        # "positions" has an entry for <bot> and for each thought. A dummy has the most possible.
        thought_tokens = steps if example.is_dummy else steps[:: self.compression]
        views = {
            "steps": steps,
            "compression": [self.compression],
            "positions": [tokenizer.start, *thought_tokens],
        }
        return Row(prompt, self.thoughts, [tokenizer.end], example.answer, tokenizer.latent, views)

    def sequences(self, row: Row) -> list[Sequence[int]]:
        return [row.token_ids, [*row.prompt, *row.views["steps"], *row.suffix, *row.target]]


@dataclasses.dataclass(frozen=True)
class RandomCompressionStage(Stage):
    max_compression: int = 1

    def draw(self, example_count: int, rng: np.random.Generator) -> PerExample:
        return rng.integers(1, self.max_compression, example_count, endpoint=True)

    def vary(self, layout: Layout, elapsed: Elapsed, random_value: int) -> Layout:
        assert isinstance(layout, CompressedLayout)
        return dataclasses.replace(layout, compression=random_value)


class GaussianHead(nn.Module):
    """Predicts the next thought, in units of the embeddings' standard deviation."""

    inner_width: int

    @nn.compact
    def __call__(self, hidden: Float[Array, "... width"]) -> tuple[Array, Array]:
        """Returns the mean and the logarithm of the standard deviation."""
        inner = nn.gelu(nn.Dense(self.inner_width, name="first")(hidden), approximate=False)
        inner = nn.LayerNorm(1e-5, name="norm")(nn.Dense(self.inner_width, name="second")(inner))
        mean, log_std = (nn.Dense(hidden.shape[-1], name=n)(inner) for n in ("mean", "log_std"))
        return mean, log_std


@dataclasses.dataclass(frozen=True, kw_only=True)
class GaussianThinker(Thinker):
    head_width: int

    keeps_last_thought: ClassVar[bool] = False
    is_stochastic: ClassVar[bool] = True

    def initial_params(self, architecture: Architecture, backbone: Params, key: Array) -> Params:
        head = GaussianHead(self.head_width).init(key, jnp.zeros(architecture.width))["params"]
        embedding_std = backbone["wte"]["embedding"].std().reshape(1)
        return backbone | {"gaussian_head": head, "embedding_std": embedding_std}

    def trained(self, params: Params) -> Params:
        return {name: params[name] for name in params.keys() - {"embedding_std"}}

    def predict_gaussian(self, params: Params, hidden: Array) -> tuple[Array, Array]:
        return GaussianHead(self.head_width).bind({"params": params["gaussian_head"]})(hidden)

    def between(self, hidden: HiddenState, slot: Slot) -> HiddenState:
        """Returns a sample or, in greedy decoding, the mean."""
        thought, log_std = self.predict_gaussian(slot.params, hidden)
        if slot.keys is not None:
            noise = jax.vmap(lambda key: jax.random.normal(key, hidden.shape[1:]))(slot.keys)
            thought += jnp.exp(log_std) * noise
        return slot.params["embedding_std"] * thought

    def should_halt(self, hidden: HiddenState, slot: Slot) -> Bool[Array, " batch"]:
        """Returns whether a sampled or, in greedy decoding, the likeliest token is <eot>."""
        logits = slot.model.logits(hidden)
        if slot.keys is not None:
            keys = jax.vmap(jax.random.fold_in, (0, None))(slot.keys, 1)
            logits += jax.vmap(lambda key: jax.random.gumbel(key, logits.shape[1:]))(keys)
        return (logits.argmax(-1) == slot.params["end_token"]) & (slot.number > 0)

    def think(
        self, model: Transformer, params: Params, prompt: Prompt, *args: Any, **kwargs: Any
    ) -> Rollout:
        """Passes each row's id of <eot> to `should_halt`, among the method's parameters."""
        return super().think(model, params | {"end_token": prompt.end}, prompt, *args, **kwargs)

    def compute_thought_log_probs(
        self, params: Params, hidden: Thoughts, thoughts: Thoughts
    ) -> Float[Array, "batch thought"]:
        """Returns each log-density as a mean over the width. A ratio of sums would overflow."""
        mean, log_std = self.predict_gaussian(params, hidden)
        scaled = thoughts / params["embedding_std"]
        return jax.scipy.stats.norm.logpdf(scaled, mean, jnp.exp(log_std)).mean(-1)


@dataclasses.dataclass(frozen=True)
class CompressionLoss:
    """The cross-entropy of all tokens after the prompt, and the Gaussian head's loss.

    Position 0 is <bot>, and position i is thought i. Each predicts the next input: the head its
    vector, and the output head one of its tokens. After the last thought, that input is <eot>.
    """

    thought_loss: str
    nll_beta: float

    def __call__(self, lesson: Lesson) -> Terms:
        model, batch, seeds, thinker = lesson.backbone, lesson.batch, lesson.seeds, lesson.thinker
        assert isinstance(thinker, GaussianThinker)
        steps, compression = batch.view("steps"), batch.view("compression").tokens
        thoughts, labels, thought_mask = _compress_steps(
            model, steps, jnp.maximum(compression, 1), seeds
        )
        prompt = batch.prompt._replace(thinks=thought_mask)
        rollout = think_in_parallel(model, prompt, thoughts, seeds)
        text_hidden, _ = read_text(model, rollout, batch.text[:, :-1], seeds)

        # The last thought is the first input of the text pass, so its state comes from there.
        hidden = jnp.concatenate([rollout.hidden, text_hidden[:, :1]], axis=1)
        labels = jnp.concatenate([labels, batch.text[:, :1]], axis=1)
        targets = jnp.concatenate([thoughts, model.embed(batch.text[:, :1])], axis=1)
        mask = jnp.concatenate([thought_mask, batch.real[:, None]], axis=1)
        indices = find_packed_indices(mask, *batch.view("positions").packed_indices.shape)
        token_loss = compute_cross_entropy(model, hidden, labels, indices).sum()
        token_loss += compute_cross_entropy(
            model, text_hidden, batch.text, batch.scored_indices
        ).sum()

        targets = jax.lax.stop_gradient(targets) / lesson.params["embedding_std"]
        mean, log_std = thinker.predict_gaussian(lesson.params, hidden)
        std = jnp.exp(log_std)
        if self.thought_loss == "nll":
            # Beta-NLL (Seitzer et al., 2022). Without the weights, the mean's gradient grows as
            # 1 / variance and dominates that of the cross-entropy.
            weights = jax.lax.stop_gradient(2 * std**2) ** self.nll_beta
            losses = -weights * jax.scipy.stats.norm.logpdf(targets, mean, std)
        else:
            noise = (
                0 if seeds is None else draw_normal(fold_in(seeds, NOISE_STREAM), *std.shape[1:])
            )
            losses = optax.squared_error(mean + std * noise, targets)
        position_count = lesson.totals.view_tokens["positions"]
        return {
            "text": Term(token_loss / (position_count + lesson.totals.tokens)),
            "thoughts": Term(losses.mean(-1).sum(where=mask) / position_count),
        }


def _compress_steps(
    model: Transformer, steps: View, compression: Int[Array, "batch 1"], seeds: ExampleSeeds
) -> tuple[Thoughts, Int[Array, "batch thought"], Bool[Array, "batch thought"]]:
    """Returns the thoughts, one random token of each as its label, and the thought mask.

    Without `seeds`, the label is the thought's first token.
    """
    indices = jnp.arange(steps.tokens.shape[1])
    thought_of_token = jnp.where(indices < steps.length[:, None], indices // compression, -1)
    membership = (thought_of_token[:, None] == indices[:, None]).astype(jnp.float32)
    token_counts = membership.sum(-1)
    sums = einsum("bts,bsd->btd", membership, model.embed(steps.tokens))
    fractions = 0 if seeds is None else draw_uniform(fold_in(seeds, LABEL_STREAM), len(indices))
    label_indices = indices * compression + (fractions * token_counts).astype(int)
    labels = jnp.take_along_axis(steps.tokens, label_indices, axis=1, mode="clip")
    return sums / jnp.sqrt(jnp.maximum(token_counts, 1))[..., None], labels, token_counts > 0
