"""Builds backbones to be trained from scratch, with a vocabulary of the training data's words."""

import math
from collections.abc import Sequence

import jax
import numpy as np

from coconut_jax.data.example import Example, compute_fingerprint
from coconut_jax.model.architecture import Architecture
from coconut_jax.model.transformer import Params, compute_param_shapes
from coconut_jax.model.weights.backbone import Backbone
from coconut_jax.runtime import data_cache
from coconut_jax.tokens.layout import split_into_segments
from coconut_jax.tokens.tokenizer import Tokenizer
from coconut_jax.tokens.word_tokenizer import find_phrases, select_words

VOCABULARY_SAMPLE_SIZE = 50_000  # The maximum number of examples whose words are counted.
HEAD_SIZE, CONTEXT = 48, 1024
WIDTH_PER_HEAD = 32
ROPE_THETA = 1e6  # So large that most of a head can match words at any distance.
EMBEDDING_STD = 0.5
FINAL_NORM_SCALE = 0.4  # So that a thought is about as long as an embedding.
# Only the keys' convolution starts at random, which lets a head match the words before a position.
# Queries and values start as their own position's input, so a head's output can be the next query.
CONVOLUTION_BOUND = 0.5
# The correlation of a layer's key matrix with its query matrix, and of its output matrix with its
# value matrix. So each head starts by attending to inputs like its own, and copying them. This is
# mimetic initialization (Trockman and Kolter, 2023), with the sign that copying needs.
MATRIX_CORRELATION = 0.9
ATTENTION_OUTPUT_GAIN, MLP_OUTPUT_GAIN = 0.5, 0.3


def create_tokenizer(examples: Sequence[Example], base: Tokenizer | None = None) -> Tokenizer:
    """Returns a tokenizer of the words in `examples`, which keeps all words of `base`."""
    sample = examples[:: math.ceil(len(examples) / VOCABULARY_SAMPLE_SIZE)]

    def choose_words() -> list[str]:
        texts = [text for example in sample for text in split_into_segments(example)]
        return select_words(texts, base.list_words() if base else find_phrases(texts))

    key = "words", compute_fingerprint(sample), base.digest if base else ""
    return Tokenizer.from_words([], data_cache.read_or_compute(key, len(sample), choose_words))


def create_architecture(
    vocabulary: int, width: int, layers: int, convolution_width: int
) -> Architecture:
    """Returns a small Llama with `vocabulary` tokens."""
    return Architecture(
        vocabulary,
        CONTEXT,
        width,
        layers,
        heads=width // WIDTH_PER_HEAD,
        mlp_width=4 * width // 3,
        activation="silu",
        family="llama",
        head_width=HEAD_SIZE,
        attention_bias=True,
        rope_theta=ROPE_THETA,
        convolution_width=convolution_width,
    )


def sample_backbone(architecture: Architecture, tokenizer: Tokenizer, seed: int) -> Backbone:
    """Returns a backbone with random weights, which depend on no data and on no word's meaning."""
    rng = np.random.default_rng(seed)

    def sample_array(path: jax.tree_util.KeyPath, x: jax.ShapeDtypeStruct) -> np.ndarray:
        module, name = path[-2].key, path[-1].key
        if module == "self_attn_k_conv":
            return rng.uniform(-CONVOLUTION_BOUND, CONVOLUTION_BOUND, x.shape).astype(np.float32)
        std = {"kernel": x.shape[0] ** -0.5, "embedding": EMBEDDING_STD}.get(name, 0)
        return np.asarray(rng.normal(name == "scale", std, x.shape), np.float32)

    def correlate(module: Params, matrix: np.ndarray) -> None:
        noise = (1 - MATRIX_CORRELATION**2) ** 0.5 * module["kernel"]
        module["kernel"] = MATRIX_CORRELATION * matrix + noise

    params: Params = jax.tree.map_with_path(sample_array, compute_param_shapes(architecture))
    params["ln_f"]["scale"] *= FINAL_NORM_SCALE
    for layer in params.values():
        if "self_attn_q_proj" in layer:
            correlate(layer["self_attn_k_proj"], layer["self_attn_q_proj"]["kernel"])
            correlate(layer["self_attn_o_proj"], layer["self_attn_v_proj"]["kernel"].T)
            layer["self_attn_o_proj"]["kernel"] *= ATTENTION_OUTPUT_GAIN
            layer["mlp_down_proj"]["kernel"] *= MLP_OUTPUT_GAIN
    # The markers start equal, as in the paper. So the first thought, which is computed at <bot>,
    # starts as what the model learns to predict at <eot>.
    table = params["wte"]["embedding"]
    table[[tokenizer.start, tokenizer.latent]] = table[tokenizer.end]
    return Backbone(architecture, params, tokenizer)


def extend_embeddings(
    trained_params: Params, tokenizer: Tokenizer, new_backbone: Backbone
) -> Params:
    """Returns `trained_params`, which use `tokenizer`, for the vocabulary of `new_backbone`.

    A new token gets its embedding from `new_backbone`, scaled to the norm of the trained ones.
    """
    old_rows = np.asarray(trained_params["wte"]["embedding"])
    rows = np.array(new_backbone.params["wte"]["embedding"])
    retained_ids = [new_backbone.tokenizer.ids[token] for token in tokenizer.ids]
    rows *= np.linalg.norm(old_rows) / np.linalg.norm(rows[retained_ids])
    rows[retained_ids] = old_rows[list(tokenizer.ids.values())]
    return trained_params | {"wte": {"embedding": rows}}
