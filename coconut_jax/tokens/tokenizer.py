"""Wraps a Hugging Face tokenizer, and adds Coconut's markers: <bot>, <eot> and <latent>."""

from __future__ import annotations

import copy
import functools
import hashlib
import json
import tempfile
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tokenizers

from coconut_jax.runtime.errors import CoconutError, summarize_error
from coconut_jax.tokens import chat, word_tokenizer

if TYPE_CHECKING:  # The import takes over a second, so only the functions that need it do it.
    import transformers

MARKERS = ("<|start-latent|>", "<|end-latent|>", "<|latent|>")
END_OF_TEXT = "<|endoftext|>"

Files = dict[str, bytes]


class Tokenizer:
    """A tokenizer with markers. They are inserted by id: their strings are encoded as plain text.

    Args:
        encoder: The tokenizer of `tokenizers`, with the markers. It is modified.
        source: The same tokenizer as an object of `transformers`, or its files' contents by name.
        added_count: The number of markers that the model has no embeddings for yet.
        chat_record: The fields of `chat_format`.

    Attributes:
        added_ids: The ids of those markers.
        ids: Each token's id, by its string.
        marker_ids: The ids `start`, `end` and `latent`.
        start: The id of <bot>, which precedes the thoughts.
        end: The id of <eot>, which follows them.
        latent: The id of the placeholder token for a thought.
        eos: The id of the end-of-text token. With a `chat_format`, it is the end-of-turn token.
        chat_format: The prompt around each question, or None if a question is a plain line.
        is_word_tokenizer: Whether it was created by `from_words`.
    """

    def __init__(
        self,
        encoder: tokenizers.Tokenizer,
        eos_token: str,
        source: transformers.PreTrainedTokenizerBase | Files,
        added_count: int = 0,
        chat_record: dict[str, Any] | None = None,
    ) -> None:
        encoder.no_truncation()
        encoder.no_padding()
        encoder.encode_special_tokens = True
        self._encoder, self._source = encoder, source
        self.is_word_tokenizer = word_tokenizer.is_word_tokenizer(encoder)
        self.ids: dict[str, int] = encoder.get_vocab()
        self.added_ids = range(len(self) - added_count, len(self))
        self.marker_ids = tuple(self.ids[marker] for marker in MARKERS)
        self.start, self.end, self.latent = self.marker_ids
        self.eos = self.ids[eos_token]
        self.chat_format = chat.ChatFormat(**chat_record) if chat_record else None
        self.decode_token = functools.cache(lambda token: self.decode([token]))

    def __len__(self) -> int:
        return len(self.ids)

    @functools.cached_property
    def backend(self) -> transformers.PreTrainedTokenizerBase:
        """The tokenizer of `transformers`, which has the chat template and writes the files."""
        if not isinstance(self._source, dict):
            return self._source
        with tempfile.TemporaryDirectory() as directory:
            _write_files(Path(directory), self._source)
            return Tokenizer.load(Path(directory)).backend

    @functools.cached_property
    def digest(self) -> str:
        """A digest of everything that the results of `encode` and `encode_questions` depend on."""
        content = f"{self.eos} {self.chat_format} {self._encoder.to_str()}"
        return hashlib.sha256(content.encode()).hexdigest()

    def encode(self, texts: Sequence[str], special_tokens: bool = False) -> list[list[int]]:
        """Returns the token ids of each of `texts`. `special_tokens` prepends the model's BOS."""
        if isinstance(texts, str):
            raise CoconutError(
                "encode takes a list of texts. For one text, call encode([text])[0]."
            )
        distinct_texts = list(dict.fromkeys(texts))  # Steps and answers often repeat.
        encodings = self._encoder.encode_batch_fast(distinct_texts, add_special_tokens=False)
        ids_by_text = dict(zip(distinct_texts, (item.ids for item in encodings), strict=True))
        prefix = self._special_prefix if special_tokens else []
        return [prefix + ids_by_text[text] for text in texts]

    def encode_questions(self, questions: Sequence[str]) -> list[list[int]]:
        """Returns the token ids of each question's prompt: its line, or its `chat_format`."""
        if self.chat_format:
            return self.chat_format.encode_questions(self.encode, questions)
        return self.encode([f"{question}\n" for question in questions], special_tokens=True)

    def with_chat_template(self, is_enabled: bool, system_prompt: str | None) -> Tokenizer:
        """Returns a pretrained tokenizer with the format of its chat template, if it has one.

        This modifies `backend`. A tokenizer that came with the markers, as an export's does,
        belongs to a model that was trained with them, and keeps its format.
        """
        if not self.added_ids:
            if system_prompt is not None or (self.chat_format and not is_enabled):
                flag = "--nochat_template" if system_prompt is None else "--system_prompt"
                raise CoconutError(f"An exported model keeps its prompt format. Drop {flag}.")
            return self
        backend = self.backend
        if not (is_enabled and backend.chat_template):
            if system_prompt is not None:
                reason = "the model has none" if is_enabled else "--nochat_template is set"
                raise CoconutError(f"--system_prompt needs a chat template, and {reason}.")
            return self
        record = chat.ChatFormat.from_template(backend, self.encode, system_prompt)._asdict()
        eos_token = chat.find_end_of_turn_token(backend)
        backend.eos_token, backend.init_kwargs[chat.CONFIG_KEY] = eos_token, record  # For `save`.
        return Tokenizer(self._encoder, eos_token, backend, len(self.added_ids), record)

    @functools.cached_property
    def _special_prefix(self) -> list[int]:
        """The special tokens that precede a text. A trailing EOS would end the question."""
        encoding = self._encoder.encode("a", add_special_tokens=True)
        return list(encoding.ids[: encoding.special_tokens_mask.index(0)])

    def decode(self, ids: Iterable[int]) -> str:
        return str(self._encoder.decode(list(ids), skip_special_tokens=False))

    def compute_unknown_fraction(self, texts: Iterable[str]) -> float:
        """Returns the fraction of words in `texts` that a word tokenizer encodes as bytes."""
        split = self._encoder.pre_tokenizer.pre_tokenize_str
        pieces = (piece for text in texts for piece, _ in split(" " + text))
        words = [piece for piece in pieces if piece.strip()[:1].isalpha()]
        return sum(word not in self.ids for word in words) / max(len(words), 1)

    def save(self, directory: Path) -> None:
        """Writes the tokenizer's files. Until `backend` is loaded, those of `source` are copied."""
        if isinstance(self._source, dict) and "backend" not in vars(self):
            _write_files(directory, self._source)
        else:
            self.backend.save_pretrained(directory)

    @classmethod
    def from_backend(cls, backend: transformers.PreTrainedTokenizerBase) -> Tokenizer:
        """Adds any missing markers to `backend`, and wraps it."""
        original_size = len(backend)
        backend.add_tokens(list(MARKERS), special_tokens=True)
        encoder = copy.deepcopy(backend.backend_tokenizer)
        chat_record = backend.init_kwargs.get(chat.CONFIG_KEY)
        return cls(encoder, backend.eos_token, backend, len(backend) - original_size, chat_record)

    @classmethod
    def load_saved(cls, directory: Path) -> Tokenizer:
        """Reads what `save` has written. Unlike `load`, it does not import `transformers`."""
        try:
            paths = [path for path in directory.rglob("*") if path.is_file()]
            files = {str(path.relative_to(directory)): path.read_bytes() for path in paths}
            encoder = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
            config = json.loads(files["tokenizer_config.json"])
            return cls(encoder, config["eos_token"], files, chat_record=config.get(chat.CONFIG_KEY))
        except Exception as error:  # The Rust code of `tokenizers` raises plain Exceptions.
            raise CoconutError(
                f"Cannot load the tokenizer in {directory} ({summarize_error(error)})."
            ) from error

    @classmethod
    def load(cls, directory: Path) -> Tokenizer:
        """Reads the tokenizer of the Hugging Face model in `directory`."""
        import transformers  # noqa: PLC0415

        hint = "It needs tokenizer.json, or vocab.json and merges.txt."
        try:
            backend = transformers.AutoTokenizer.from_pretrained(
                directory, local_files_only=True, trust_remote_code=False
            )
        except Exception as error:  # The Rust code of `tokenizers` raises plain Exceptions.
            raise CoconutError(
                f"Cannot load the tokenizer in {directory} ({summarize_error(error)}).\n{hint}"
            ) from error
        # If the files are missing, transformers builds a tokenizer that returns no tokens.
        if not backend.encode("a", add_special_tokens=False) or backend.eos_token_id is None:
            raise CoconutError(f"{directory} has no tokenizer with an end-of-text token. {hint}")
        return cls.from_backend(backend)

    @classmethod
    def from_words(cls, texts: Iterable[str], phrases: Collection[str] = ()) -> Tokenizer:
        """Returns a tokenizer of the most frequent words in `texts`. Others fall back to bytes.

        Each of `phrases`, which are whole words or sequences of them, becomes a token too.
        """
        encoder = word_tokenizer.create_word_tokenizer(word_tokenizer.select_words(texts, phrases))
        encoder.add_special_tokens([END_OF_TEXT, *MARKERS])
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END_OF_TEXT}
        files = {
            "tokenizer.json": encoder.to_str(pretty=True).encode(),
            "tokenizer_config.json": json.dumps(config).encode(),
        }
        return cls(encoder, END_OF_TEXT, files, len(MARKERS))

    def list_words(self) -> set[str]:
        """Returns the words and phrases of a tokenizer from `from_words`."""
        return self.ids.keys() - {*word_tokenizer.BYTE_TOKENS, END_OF_TEXT, *MARKERS}


def _write_files(directory: Path, files: Files) -> None:
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
