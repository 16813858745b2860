"""The tokenizer of a model that is trained from scratch: one token for each frequent word."""

import collections
import itertools
import json
import re
from collections.abc import Collection, Iterable, Sequence

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

# Matches a word, a digit or punctuation. Each is one token of the word tokenizer.
WORD_PATTERN = r" ?[^\W\d_]+| ?\d| ?[^\s\w]+\n?|[\s\S]"
# A word merges with its predecessor if that pair makes up this fraction of a text, and this
# fraction of the word's occurrences. Only text from templates has such pairs.
MIN_PHRASE_FREQUENCY, MIN_PHRASE_DEPENDENCE = 0.05, 0.75
PHRASE_SAMPLE_SIZE = 5000  # In texts.
MAX_WORD_COUNT = 4096
BYTE_TOKENS = tuple(f"<0x{byte:02X}>" for byte in range(256))


def select_words(texts: Iterable[str], phrases: Collection[str]) -> list[str]:
    """Returns the sorted vocabulary: `phrases`, and the most frequent words in `texts`."""
    pattern = re.compile(_create_pattern(phrases))
    counts = collections.Counter(
        itertools.chain.from_iterable(pattern.findall(" " + text) for text in texts)
    )
    return sorted({*phrases, *(word for word, _ in counts.most_common(MAX_WORD_COUNT))})


def find_phrases(texts: Sequence[str]) -> list[str]:
    """Returns the pairs of words that `texts` repeat so regularly that each can be one token."""
    sample = [re.findall(WORD_PATTERN, " " + text) for text in texts[:PHRASE_SAMPLE_SIZE]]
    word_counts = collections.Counter(itertools.chain.from_iterable(sample))
    pair_counts = collections.Counter(
        pair for words in sample for pair in itertools.pairwise(words)
    )
    return [
        first + second
        for (first, second), count in pair_counts.items()
        if count >= MIN_PHRASE_FREQUENCY * word_counts.total()
        and count >= MIN_PHRASE_DEPENDENCE * word_counts[second]
        and re.fullmatch(r"\D+ [^\W\d_]+", first + second)
    ]


def _create_pattern(words: Iterable[str]) -> str:
    """Returns the pattern of one token: a phrase among `words`, or else a single word."""
    phrases = sorted(word for word in words if not re.fullmatch(WORD_PATTERN, word))
    return "".join(rf"{re.escape(phrase)}\b|" for phrase in phrases) + WORD_PATTERN


def is_word_tokenizer(encoder: tokenizers.Tokenizer) -> bool:
    """Returns whether `encoder` splits texts as a result of `create_word_tokenizer` does."""
    if not isinstance(encoder.pre_tokenizer, pre_tokenizers.Split):
        return False
    pattern = json.loads(encoder.pre_tokenizer.__getstate__())["pattern"]
    return bool(pattern.get("Regex", "").endswith(WORD_PATTERN))


def create_word_tokenizer(words: Sequence[str]) -> tokenizers.Tokenizer:
    """Returns a tokenizer of `words`, with byte fallback.

    It prepends a space to each line, so that a word has the same token at the start of a line.
    """
    ids = {token: i for i, token in enumerate([*BYTE_TOKENS, *words])}
    tokenizer = tokenizers.Tokenizer(models.BPE(ids, [], byte_fallback=True, ignore_merges=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Replace(Regex(r"\n(?!\z)"), "\n "), normalizers.Prepend(" ")]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(_create_pattern(words)), "isolated")
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Replace("\n ", "\n"),
            decoders.Strip(" ", left=1),
        ]
    )
    return tokenizer
