"""Samples several replies to each question, by adding noise to thoughts or by sampling tokens.

Every random number is a hash of the seed, the question, the sample index and the position. So a
reply does not depend on the other questions in its batch.
"""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from coconut_jax.inference.decode import Choice, Decoded, DecodeState, Logits, StopCriteria, decode
from coconut_jax.model.dropout import draw_gumbel, draw_normal, fold_in
from coconut_jax.model.transformer import Params, Transformer
from coconut_jax.runtime.errors import CoconutError, look_up
from coconut_jax.runtime.flags import MAX_SEED, require_in_range
from coconut_jax.thinking.context import Patch
from coconut_jax.thinking.thinker import Thinker
from coconut_jax.tokens.batching import Prompt, Tensor

DEFAULT_TEMPERATURE = 0.6  # The value that You et al. (2025) use for Coconut.
MAX_SAMPLES = 256
# What each sampler varies between the samples.
SAMPLERS = {
    "thoughts": "noisy thoughts, greedy text",
    "text": "deterministic thoughts, sampled text",
    "policy": "the method's own random thoughts, sampled text",
    "exploration": "the exploration of training, sampled text",
}


class Sampling(NamedTuple):
    """The options for sampling.

    Attributes:
        samples: The number of replies to each question.
        temperature: The softmax temperature for tokens, or the standard deviation of the noise
            that is added to thoughts.
        seed: The random seed.
        answer_only: Whether this is the control condition, which samples only the answer. The
            tokens before the answer are then greedy, and the thoughts have no noise.
        sampler: One of `SAMPLERS`, or None for the default of the model's method.
    """

    samples: int
    temperature: float
    seed: int = 0
    answer_only: bool = False
    sampler: str | None = None

    @classmethod
    def from_flags(
        cls, samples: int | None, temperature: float | None, seed: int, sampler: str | None = None
    ) -> "Sampling | None":
        """Validates the flags. Returns None, for greedy decoding, if none of them is set."""
        require_in_range("samples", samples, 1, MAX_SAMPLES)
        require_in_range("temperature", temperature, 0, 1000)
        require_in_range("seed", seed, 0, MAX_SEED)
        if sampler is not None:
            look_up("sampler", sampler, SAMPLERS)
        if samples is None and temperature is None:
            if seed or sampler:
                flag = "seed" if seed else "sampler"
                raise CoconutError(f"--{flag} would have no effect without --samples. Drop it.")
            return None
        temperature = DEFAULT_TEMPERATURE if temperature is None else temperature
        return cls(samples or 1, temperature, seed, sampler=sampler)


class SamplingInputs(NamedTuple):
    """Each row's sampling parameters. They are arrays, so the control needs no new compilation.

    Attributes:
        seeds: The random seed.
        noise: The standard deviation of the noise that is added to thoughts.
        temperature: The softmax temperature for tokens.
        trigger_token: Decoding is greedy until this token is generated. With -1, sampling begins
            at the first token.
    """

    seeds: UInt32[Tensor, " batch"]
    noise: Float[Tensor, " batch"]
    temperature: Float[Tensor, " batch"]
    trigger_token: Int[Tensor, " batch"]


def derive_seeds(prompts: Sequence[Sequence[int]], seed: int) -> UInt32[np.ndarray, " prompt"]:
    """Returns a seed for each of `prompts`, which is a checksum of `seed` and its tokens."""
    contents = (np.array([seed, *prompt], "<i4").tobytes() for prompt in prompts)
    return np.array(list(map(zlib.crc32, contents)), np.uint32)


def sample_tokens(
    logits: Logits, temperature: Float[Array, " batch"], seeds: Array
) -> Int[Array, " batch"]:
    """Samples a token per row of `logits` by the Gumbel-max trick. `temperature` 0 is greedy."""
    return (logits + temperature[:, None] * draw_gumbel(seeds, logits.shape[-1])).argmax(-1)


def decode_samples(
    model: Transformer,
    thinker: Thinker,
    static_argument: tuple[StopCriteria, int, bool],
    params: Params,
    prompt: Prompt,
    suffix: Int[Array, "batch suffix"],
    patch: Patch,
    sampling_inputs: SamplingInputs,
) -> Decoded:
    """Runs `decode` once for each sample. The outputs have a sample axis after the batch axis.

    `static_argument` holds the stop criteria, the number of samples, and whether the thinker gets
    seeds. `jax.vmap` repeats only the operations that depend on the sample, so the question is
    usually prefilled and cached once.
    """
    stop_criteria, sample_count, uses_thinker_randomness = static_argument
    _, thought_count, width = patch.vectors.shape

    def decode_one_sample(sample_index: Array) -> Decoded:
        thought_seeds, text_seeds = (
            fold_in(fold_in(sampling_inputs.seeds, sample_index), stream) for stream in (0, 1)
        )
        noise = draw_normal(thought_seeds, thought_count, width)
        noisy_patch = patch._replace(noise=sampling_inputs.noise[:, None, None] * noise)

        def sample_next_tokens(logits: Logits, state: DecodeState) -> Choice:
            is_sampling = (state.tokens == sampling_inputs.trigger_token[:, None]).any(1)
            temperature = sampling_inputs.temperature * is_sampling
            return Choice(sample_tokens(logits, temperature, fold_in(text_seeds, state.length)))

        return decode(
            model,
            thinker,
            stop_criteria,
            params,
            prompt,
            suffix,
            noisy_patch,
            sample_next_tokens,
            ("sample",),
            thought_seeds if uses_thinker_randomness else None,
        )

    return jax.vmap(decode_one_sample, out_axes=1, axis_name="sample")(jnp.arange(sample_count))
