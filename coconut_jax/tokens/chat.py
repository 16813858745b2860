"""A tokenizer's chat template, rendered once for one question and one reply.

A run stores the result with its tokenizer, so its token ids never depend on a later rendering.
"""

from __future__ import annotations

import datetime
import itertools
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from coconut_jax.runtime.errors import CoconutError, summarize_error

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Backend

CONFIG_KEY = "coconut_chat_format"  # The entry of tokenizer_config.json that has the `ChatFormat`.
QUESTION_PLACEHOLDER, REPLY_PLACEHOLDER = "COCONUT_QUESTION", "COCONUT_REPLY"
SAMPLE_QUESTION = 'What\'s "2 + 2"?\nCount.'
# The date for a template that states one. Llama 3.1's template has the same default.
TEMPLATE_DATE = datetime.date(2024, 7, 26)
DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")

# Returns the ids of each text, and encodes the name of a special token as text.
Encode = Callable[[Sequence[str]], list[list[int]]]


class ChatFormat(NamedTuple):
    """The prompt around a question. `QUESTION_PLACEHOLDER` stands for the question in its texts.

    Attributes:
        prompt: The rendered template.
        segment: The part of `prompt` between the special tokens around the question. It is encoded
            with the question, since a token can span their boundary.
        prefix_ids, suffix_ids: The tokens before and after those of `segment`.
        skipped_count: The number of leading tokens of `segment` that `prefix_ids` replaces. Some
            tokenizers encode the start of a text differently after a special token.
    """

    prompt: str
    segment: str
    prefix_ids: list[int]
    suffix_ids: list[int]
    skipped_count: int

    @classmethod
    def from_template(
        cls, backend: Backend, encode: Encode, system_prompt: str | None
    ) -> ChatFormat:
        """Refuses a template whose token ids this format cannot reproduce."""
        if special_tokens := split_at_special_tokens(backend, system_prompt or "")[1::2]:
            raise CoconutError(
                f"--system_prompt contains the special token {special_tokens[0]}. Remove it."
            )
        prompt = _render_template(backend, system_prompt, QUESTION_PLACEHOLDER)
        if prompt.count(QUESTION_PLACEHOLDER) != 1:
            raise _create_template_error("it does not contain the question exactly once")
        if (system_prompt or "").strip() not in prompt:
            raise CoconutError("The model's chat template ignores --system_prompt. Drop the flag.")

        def encode_template(text: str) -> list[int]:
            return backend.encode(text, add_special_tokens=False)

        segments = split_at_special_tokens(backend, prompt)
        index = next(i for i, segment in enumerate(segments) if QUESTION_PLACEHOLDER in segment)
        leading_ids = encode_template("".join(segments[: index + 1]))
        (segment_ids,) = encode([segments[index]])
        pairs = zip(reversed(leading_ids), reversed(segment_ids), strict=False)
        common_count = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        chat_format = cls(
            prompt,
            segments[index],
            prefix_ids=leading_ids[: len(leading_ids) - common_count],
            suffix_ids=encode_template("".join(segments[index + 1 :])),
            skipped_count=len(segment_ids) - common_count,
        )
        expected_ids = encode_template(_render_template(backend, system_prompt, SAMPLE_QUESTION))
        if chat_format.encode_questions(encode, [SAMPLE_QUESTION]) != [expected_ids]:
            raise _create_template_error("the tokens around a question depend on the question")
        return chat_format

    def encode_questions(self, encode: Encode, questions: Sequence[str]) -> list[list[int]]:
        """Returns the ids of each question's prompt. Only the template adds special tokens."""
        segments = [self.segment.replace(QUESTION_PLACEHOLDER, text) for text in questions]
        return [
            self.prefix_ids + ids[self.skipped_count :] + self.suffix_ids
            for ids in encode(segments)
        ]


def find_end_of_turn_token(backend: Backend) -> str:
    """Returns the first special token after a reply or, if there is none, the end-of-text token."""
    conversation = _render_template(backend, None, QUESTION_PLACEHOLDER, REPLY_PLACEHOLDER)
    ending = conversation.partition(REPLY_PLACEHOLDER)[2]
    return next(iter(split_at_special_tokens(backend, ending)[1::2]), str(backend.eos_token))


def split_at_special_tokens(backend: Backend, text: str) -> list[str]:
    """Returns the parts of `text`. Those at odd indices are the names of special tokens."""
    names = [token.content for token in backend.added_tokens_decoder.values() if token.special]
    pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.split(f"({pattern})", text)


def _render_template(
    backend: Backend, system_prompt: str | None, question: str, reply: str | None = None
) -> str:
    """Returns the text of a conversation. Without a `reply`, it ends with the generation prompt."""
    contents = {"system": system_prompt, "user": question, "assistant": reply}
    messages = [{"role": role, "content": x} for role, x in contents.items() if x is not None]
    try:
        template = DATE_CALL.sub(
            lambda call: repr(TEMPLATE_DATE.strftime(call["format"])), backend.get_chat_template()
        )
        text = backend.apply_chat_template(
            messages,
            chat_template=template,
            tokenize=False,
            add_generation_prompt=reply is None,
            # Qwen3's prompt then has the empty think block that precedes a reply in a conversation.
            enable_thinking=False,
        )
    except Exception as error:  # A template is a program, and can raise any error.
        raise _create_template_error(summarize_error(error)) from error
    return str(text)


def _create_template_error(cause: str) -> CoconutError:
    return CoconutError(
        f"Cannot apply the model's chat template ({cause}). --nochat_template trains without it."
    )
