"""Wraps a Hugging Face tokenizer, and adds Coconut's markers: <bot>, <eot> and <latent>."""

from __future__ import annotations

import copy
import functools
import hashlib
import json
import tempfile
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import tokenizers

from coconut_jax.runtime.errors import CoconutError, summarize_error
from coconut_jax.tokens import word_tokenizer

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

    Attributes:
        added_ids: The ids of those markers.
        ids: Each token's id, by its string.
        marker_ids: The ids `start`, `end` and `latent`.
        start: The id of <bot>, which precedes the thoughts.
        end: The id of <eot>, which follows them.
        latent: The id of the placeholder token for a thought.
        eos: The id of the end-of-text token.
        is_word_tokenizer: Whether it was created by `from_words`.
    """

    def __init__(
        self,
        encoder: tokenizers.Tokenizer,
        eos_token: str,
        source: transformers.PreTrainedTokenizerBase | Files,
        added_count: int = 0,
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
        """A digest of everything that the results of `encode` depend on."""
        return hashlib.sha256(f"{self.eos} {self._encoder.to_str()}".encode()).hexdigest()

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
        return cls(encoder, backend.eos_token, backend, len(backend) - original_size)

    @classmethod
    def load_saved(cls, directory: Path) -> Tokenizer:
        """Reads what `save` has written. Unlike `load`, it does not import `transformers`."""
        try:
            paths = [path for path in directory.rglob("*") if path.is_file()]
            files = {str(path.relative_to(directory)): path.read_bytes() for path in paths}
            encoder = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
            eos_token = json.loads(files["tokenizer_config.json"])["eos_token"]
            return cls(encoder, eos_token, files)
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
