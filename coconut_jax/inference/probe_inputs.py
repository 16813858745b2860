"""Validates the questions, replies, patches and hooks that users pass to a `Model`."""

import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from coconut_jax.data.example import Example
from coconut_jax.data.readers.texts import FieldValueError, to_text
from coconut_jax.inference.reasoner import EncodedPrompts, Reasoner, Reply
from coconut_jax.model.architecture import Architecture
from coconut_jax.model.interventions import SEGMENTS, SITES, Hook, Intervention
from coconut_jax.runtime.errors import CoconutError, describe_value, look_up, summarize_error
from coconut_jax.runtime.flags import check_type
from coconut_jax.thinking.context import Patch

PatchFunction = Callable[[Float[np.ndarray, "question width"]], ArrayLike]
Replacements = Mapping[int, ArrayLike | PatchFunction]  # By the index of the thought.


def create_examples(questions: Sequence[str]) -> list[Example]:
    if isinstance(questions, str):
        raise CoconutError("Give a list of questions. For one, write [question].")
    texts, examples = [check_type("question", question, str) for question in questions], []
    for number, text in enumerate(texts, 1):
        origin = "The question" if len(texts) == 1 else f"Question {number}"
        try:
            examples.append(Example(to_text(text), (), "", origin=origin))
        except FieldValueError as error:
            raise CoconutError(f"{origin} {error}.") from error
        if not examples[-1].question:
            raise CoconutError(f"{origin} is empty.")
    return examples


def list_reply_texts(replies: Sequence[str | Reply], question_count: int) -> list[str]:
    if isinstance(replies, str | Reply):
        raise CoconutError("Give a list of replies. For one, write [reply].")
    texts = [x.text if isinstance(x, Reply) else check_type("reply", x, str) for x in replies]
    if len(texts) != question_count:
        raise CoconutError(f"There are {len(texts)} replies for {question_count} questions.")
    for number, text in enumerate(texts, 1):
        try:
            to_text(text)  # Only for validation: a reply's whitespace is part of its tokens.
        except FieldValueError as error:
            raise CoconutError(f"Reply {number} {error}.") from error
    return texts


def create_intervention(
    hooks: Sequence[Hook] | None,
    blocked: Sequence[Sequence[str]] | None,
    architecture: Architecture,
) -> Intervention | None:
    """Validates `hooks`, and the pairs of segments `blocked`."""
    if not all(isinstance(hook, Hook) for hook in hooks or ()):
        raise CoconutError("hooks should be a list of coconut_jax.Hook.")
    for hook in hooks or ():
        _check_hook(hook, architecture)
    pairs: list[Any] = []
    for pair in blocked or ():
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise CoconutError(
                "block_attention should be a list of pairs, as [('text', 'question')]."
            )
        for segment in pair:
            look_up("segment", segment, dict.fromkeys(SEGMENTS))
        pairs.append(tuple(pair))
    # Each call traces new copies, since a function may read variables that have changed.
    copies = tuple(map(dataclasses.replace, hooks or ()))
    return Intervention(copies, tuple(pairs)) if copies or pairs else None


def _check_hook(hook: Hook, architecture: Architecture) -> None:
    look_up("site", hook.site, dict.fromkeys(SITES))
    look_up("segment", hook.segment, dict.fromkeys(SEGMENTS))
    if not (_is_integer(hook.layer) and 0 <= hook.layer < architecture.depth):
        raise CoconutError(
            f"There is no layer {hook.layer!r}. Choose from 0 to {architecture.depth - 1}."
        )
    head_shape = architecture.heads, architecture.head_size
    shape = head_shape if hook.site == "heads" else (architecture.width,)
    expected = f"A hook at {hook.site!r} should be a JAX function from and to the shape {shape}"
    try:
        result = jax.eval_shape(lambda x: hook.function(x), jax.ShapeDtypeStruct(shape, np.float32))
    except Exception as error:
        raise CoconutError(f"{expected}. It failed ({summarize_error(error)}).") from error
    if getattr(result, "shape", None) != shape:
        raise CoconutError(f"{expected}. It returned {describe_value(result)}.")


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def create_patch(
    replacements: Replacements | None,
    prompts: EncodedPrompts,
    reasoner: Reasoner,
    intervention: Intervention | None = None,
) -> Patch | None:
    """Returns `replacements` as arrays. A function sees the effects of the earlier replacements."""
    replacements = replacements or {}
    count, shape = reasoner.layout.thoughts, (len(prompts.rows), reasoner.model.architecture.width)
    keys = _resolve_patch_keys(replacements, count)
    if not prompts.rows or not (keys or intervention):
        return None
    thoughts = np.zeros((shape[0], count, shape[1]), np.float32)
    patch = Patch(np.zeros((shape[0], count), bool), thoughts, intervention=intervention)
    for index in sorted(keys):
        if callable(vectors := replacements[keys[index]]):
            vectors = vectors(reasoner.compute_thoughts(prompts, patch)[:, index].copy())
        try:
            array = np.asarray(vectors, np.float32)
        except (ValueError, TypeError) as error:
            raise CoconutError(f"The patch for thought {index} is no array of numbers.") from error
        if array.shape not in (shape[1:], shape) or not np.isfinite(array).all():
            raise CoconutError(
                f"The patch for thought {index} should be finite, with the shape {shape[1:]} or "
                f"{shape}. Its shape is {array.shape}."
            )
        patch.mask[:, index], patch.vectors[:, index] = True, array
    return patch


def _resolve_patch_keys(replacements: Replacements, thought_count: int) -> dict[int, int]:
    """Returns each key of `replacements`, by the non-negative index of its thought."""
    keys: dict[int, int] = {}
    for key in replacements:
        if not (_is_integer(key) and -thought_count <= key < thought_count):
            raise CoconutError(
                f"There is no thought {key!r} to patch among {thought_count}. "
                "The keys of patch are integer indices, from 0."
            )
        if (index := int(key) % thought_count) in keys:
            raise CoconutError(
                f"The keys {keys[index]} and {key} of patch both name thought {index}. Keep one."
            )
        keys[index] = key
    return keys


def to_vectors(vectors: ArrayLike, width: int) -> Float[np.ndarray, "... width"]:
    try:
        array = np.asarray(vectors, np.float32)
    except (ValueError, TypeError) as error:
        raise CoconutError("vectors should be an array of numbers.") from error
    if array.shape[-1:] != (width,):
        raise CoconutError(f"vectors should have the shape (..., {width}), not {array.shape}.")
    return array
