"""The `generate` of an exported model: it computes the thoughts, and then decodes, in PyTorch.

`export` copies this file to custom_generate/generate.py, where transformers loads it with
`trust_remote_code=True`. So it imports nothing of coconut-jax, and its docstrings give the tensors'
shapes. The entry `coconut` of config.json describes the prompt.
"""

import itertools
import re
import unicodedata
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
import torch
import transformers

CACHE_KEYWORDS = ("cache", "past_key_values")  # Earlier versions of transformers use the second.
QUESTION_PLACEHOLDER = "COCONUT_QUESTION"  # It stands for the question in the entry `chat`.
Keywords = dict[str, Any]


class Prompts(NamedTuple):
    """A left-padded batch of input vectors."""

    vectors: torch.Tensor  # (batch, position, width)
    mask: torch.Tensor  # (batch, position), which is 0 at padding.

    @classmethod
    def from_rows(cls, rows: list[torch.Tensor]) -> "Prompts":
        """Pads `rows`, each of shape (position, width)."""
        masks = [torch.ones(len(row), dtype=torch.long, device=row.device) for row in rows]
        pad = torch.nn.utils.rnn.pad_sequence
        return cls(*(pad(x, batch_first=True, padding_side="left") for x in (rows, masks)))


class ReplyCriteria(transformers.StoppingCriteria):
    """Stops a row after `eos_count` end-of-text tokens, or after its entry of `max_lengths`."""

    def __init__(self, start: int, max_lengths: torch.Tensor, eos: int, eos_count: int) -> None:
        self.start, self.max_lengths, self.eos_count = start, max_lengths, eos_count
        self.eos_token_id = eos  # transformers pads stopped rows if a criterion has this attribute.

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        replies = input_ids[:, self.start :]
        # Beams and samples repeat each row.
        max_lengths = self.max_lengths.repeat_interleave(len(replies) // len(self.max_lengths))
        has_ended = (replies == self.eos_token_id).sum(1) >= self.eos_count
        return has_ended | (replies.shape[1] >= max_lengths.to(replies.device))


@torch.no_grad()
def generate(
    inputs: torch.Tensor | None = None,
    generation_config: Any = None,
    *,
    model: Any,
    input_ids: torch.Tensor | None = None,
    attention_mask: torch.Tensor | None = None,
    **keywords: Any,
) -> Any:
    """Returns `input_ids`, (batch, position), with the reply to each row's question appended.

    A row holds only the question. The markers and the thoughts are inserted here, and are not
    returned. The other arguments are those of the standard `generate`, which decodes the reply.
    """
    decode = type(model).generate  # `model.generate` is this function.
    input_ids = inputs if input_ids is None else input_ids
    if input_ids is None:  # The caller has built the whole prompt, as `inputs_embeds`.
        return decode(model, None, generation_config, attention_mask=attention_mask, **keywords)
    keywords = _merge_keywords(generation_config, keywords, input_ids.shape[1])
    if any(keywords[name].get_seq_length() for name in CACHE_KEYWORDS if name in keywords):
        raise ValueError(
            "generate inserts thoughts after the question, so the cache must be empty."
        )
    for name in ("position_ids", "token_type_ids"):  # They describe `input_ids`, not the prompt.
        keywords.pop(name, None)

    settings, context = model.config.coconut, model.config.max_position_embeddings
    if attention_mask is None:  # The tokenizer pads on the left, with the end-of-text token.
        attention_mask = (input_ids != model.config.eos_token_id).cumsum(1) > 0
    tokenizer = _load_tokenizer(model, keywords.get("tokenizer"))
    questions = encode_questions(tokenizer, input_ids, attention_mask, settings.get("chat"))
    added_length = len(settings["before"]) + settings["thoughts"] + len(settings["after"])
    if (length := max(map(len, questions)) + added_length) >= context:
        raise ValueError(
            f"A question and its thoughts have {length} tokens, and the context is {context}."
        )
    prompts, cache = think(model, questions)

    if settings["ends"] > 1:
        keywords["eos_token_id"] = None  # Otherwise decoding stops at the first one.
    options = vars(model.generation_config) | keywords
    repeats_rows = any((options[name] or 1) > 1 for name in ("num_beams", "num_return_sequences"))
    if not (repeats_rows or options["cache_implementation"] or keywords.keys() & CACHE_KEYWORDS):
        keywords |= cache  # Otherwise `decode` fills a cache of its own.
    criteria = ReplyCriteria(
        input_ids.shape[1],
        context - prompts.mask.sum(1),
        model.config.eos_token_id,
        settings["ends"],
    )
    keywords["stopping_criteria"] = transformers.StoppingCriteriaList(
        [*keywords.get("stopping_criteria", ()), criteria]
    )
    with model.register_forward_pre_hook(_clamp_positions, with_kwargs=True):
        return decode(
            model,
            input_ids=input_ids,
            inputs_embeds=prompts.vectors,
            attention_mask=prompts.mask,
            **keywords,
        )


def encode_questions(
    tokenizer: tokenizers.Tokenizer,
    input_ids: torch.Tensor,
    attention_mask: torch.Tensor,
    chat: Keywords | None = None,
) -> list[list[int]]:
    """Returns the ids that training has for each row's question: its line, or its `chat` prompt.

    The text is tokenized again, since the question's tokens can merge with the text around it.
    """
    sample = tokenizer.encode("a")  # The tokenizer may add special tokens around a text.
    start = sample.special_tokens_mask.index(0)
    prefix, suffix = sample.ids[:start], sample.ids[start + sample.special_tokens_mask.count(0) :]

    def encode(question: str) -> list[int]:
        if not chat:
            return prefix + tokenizer.encode(question + "\n", add_special_tokens=False).ids
        segment = chat["segment"].replace(QUESTION_PLACEHOLDER, question)
        ids = tokenizer.encode(segment, add_special_tokens=False).ids[chat["skipped_count"] :]
        return chat["prefix_ids"] + ids + chat["suffix_ids"]

    def decode(ids: list[int]) -> str:
        if ids[: len(prefix)] == prefix:
            ids = ids[len(prefix) :]
        if suffix and ids[-len(suffix) :] == suffix:
            ids = ids[: -len(suffix)]
        return _decode_text(tokenizer, ids).strip()

    # Matches a row that already has the chat template, after any second BOS.
    pattern = re.escape(decode(encode(QUESTION_PLACEHOLDER))).replace(QUESTION_PLACEHOLDER, "(.*)")
    bos = re.escape(_decode_text(tokenizer, prefix))
    templated = re.compile(rf"(?:{bos})?\s*{pattern}", re.DOTALL)
    questions: list[list[int]] = []
    for row, mask in zip(input_ids.cpu(), attention_mask.cpu().bool(), strict=True):
        text = decode(row[mask].tolist())
        if chat and (match := templated.fullmatch(text)):
            text = match[1].strip()
        if not text:
            raise ValueError(f"Row {len(questions)} of input_ids has no question.")
        questions.append(encode(unicodedata.normalize("NFC", text.replace("\r\n", "\n"))))
    return questions


def think(model: Any, questions: list[list[int]]) -> tuple[Prompts, Keywords]:
    """Returns the inputs that precede each reply, and the keyword argument of their KV cache.

    The cache covers all but the last inputs. There is none if no forward pass was needed, or if the
    rows have different numbers of thoughts.
    """
    settings, embeddings = model.config.coconut, model.get_input_embeddings()

    def embed(ids: list[int]) -> torch.Tensor:
        return embeddings(torch.tensor(ids, dtype=torch.long, device=model.device))

    rows = [embed(question + settings["before"]) for question in questions]
    if settings["pause"] is None and settings["thoughts"]:
        thoughts, cache = _feed_back_hidden_states(model, Prompts.from_rows(rows))
    else:
        thoughts, cache = [embed([settings["pause"]] * settings["thoughts"])] * len(rows), {}
    after = embed(settings["after"])
    rows = [torch.cat([*parts, after]) for parts in zip(rows, thoughts, strict=True)]
    return Prompts.from_rows(rows), cache


def _decode_text(tokenizer: tokenizers.Tokenizer, ids: list[int]) -> str:
    """Returns the text that was encoded as `ids`, with the names of any special tokens in it."""
    segments = [ids]
    if tokenizer.normalizer and tokenizer.normalizer.normalize_str("a") != "a":
        # It has prepended a space to each text between special tokens, and decoding removes one.
        special_ids = tokenizer.get_added_tokens_decoder()
        segments = [list(group) for _, group in itertools.groupby(ids, special_ids.__contains__)]
    return "".join(tokenizer.decode(segment, skip_special_tokens=False) for segment in segments)


def _feed_back_hidden_states(model: Any, prompts: Prompts) -> tuple[list[torch.Tensor], Keywords]:
    """Returns each row's thoughts, (thought, width), and the cache that `think` returns."""
    settings, (vectors, mask) = model.config.coconut, prompts
    thoughts: list[torch.Tensor] = []
    cache: Keywords = {}
    counts = mask.new_zeros(len(mask))
    is_thinking = torch.ones_like(counts, dtype=torch.bool)
    while len(thoughts) < settings["thoughts"] and is_thinking.any():
        output = model.base_model(
            inputs_embeds=vectors,
            attention_mask=mask,
            position_ids=(mask.cumsum(1) - 1).clamp(min=0)[:, -vectors.shape[1] :],
            use_cache=True,
            return_dict=True,
            **cache,
        )
        cache = {name: output[name] for name in output.keys() & CACHE_KEYWORDS}
        vectors = output.last_hidden_state[:, -1:].to(mask.device)
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        thoughts.append(vectors)
        counts += is_thinking
        if head := settings["stop"]:
            features = vectors[:, 0].float()  # The head stays in float32.
            is_thinking &= features @ features.new_tensor(head["weight"]) + head["bias"] <= 0
    rows = [row[:count] for row, count in zip(torch.cat(thoughts, 1), counts, strict=True)]
    return rows, cache if (counts == len(thoughts)).all() else {}


def _merge_keywords(generation_config: Any, keywords: Keywords, input_length: int) -> Keywords:
    """Returns the values that the caller has set, with `max_length` as `max_new_tokens`."""
    values = vars(generation_config) if generation_config else {}
    merged = {
        name: value
        for name, value in (*values.items(), *keywords.items())
        if value is not None and not name.startswith(("_", "transformers_version"))
    }
    if "max_length" in merged:  # It counts `input_ids`, and not the longer prompt.
        merged.setdefault("max_new_tokens", merged.pop("max_length") - input_length)
    return merged


def _clamp_positions(model: Any, arguments: tuple, keywords: Keywords) -> tuple[tuple, Keywords]:
    """Keeps the padding of a row that has filled the context within the position embeddings."""
    positions = keywords["position_ids"].clamp(max=model.config.max_position_embeddings - 1)
    return arguments, keywords | {"position_ids": positions}


def _load_tokenizer(model: Any, given: Any) -> tokenizers.Tokenizer:
    """Returns a copy of `given`, or the tokenizer that is stored with `model`, and caches it.

    It encodes the name of a special token as text, as in training.
    """
    if not hasattr(model, "question_tokenizer"):
        model.question_tokenizer = tokenizers.Tokenizer.from_str(
            given.backend_tokenizer.to_str() if given else _read_tokenizer_file(model.name_or_path)
        )
    tokenizer = model.question_tokenizer
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True
    return tokenizer


def _read_tokenizer_file(name_or_path: str) -> str:
    revision = Path(__file__).parents[1].name  # For a model of the Hub, its commit.
    try:
        path = transformers.utils.cached_file(name_or_path, "tokenizer.json", revision=revision)
    except OSError as error:
        raise OSError(
            f"Cannot read tokenizer.json of {name_or_path}. Pass tokenizer= to generate."
        ) from error
    return Path(str(path)).read_text(encoding="utf-8")
