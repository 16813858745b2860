"""Encodes many texts with a word tokenizer, by encoding each distinct word once.

In a word tokenizer, a space starts a new token unless it is inside a phrase. So texts can be split
at all other spaces, and the pieces can be encoded independently.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from jaxtyping import Int

from coconut_jax.tokens.tokenizer import Tokenizer

ESCAPED_SPACE = b"\xff"  # Replaces a space that is no separator. UTF-8 never has this byte.
# A text that matches is encoded whole. Splitting it would give an empty piece, or a piece with a
# trailing newline, and the normalizer treats both differently inside a text.
IRREGULAR_SPACING = r"^ | $|  |\n "


def encode_in_bulk(
    tokenizer: Tokenizer, texts: Sequence[str]
) -> tuple[Int[np.ndarray, " token"], Int[np.ndarray, " text+1"]]:
    """Returns `tokenizer.encode(texts)` concatenated, and the index at which each text starts."""
    import pyarrow.compute as pc  # noqa: PLC0415  Only training needs it, so generate skips it.

    original = escaped = pa.array(texts, pa.large_binary())
    # The words that follow a space inside a phrase, such as "a" in " is a".
    inner_words = {word for token in tokenizer.ids for word in token[1:].split(" ")[1:]}
    for word in inner_words:
        encoded_word = word.encode()
        escaped = pc.replace_substring(escaped, b" " + encoded_word, ESCAPED_SPACE + encoded_word)
    is_irregular = pc.match_substring_regex(original, IRREGULAR_SPACING)
    unsplit = pc.replace_substring(original.filter(is_irregular), b" ", ESCAPED_SPACE)
    pieces_by_text = pc.split_pattern(pc.replace_with_mask(escaped, is_irregular, unsplit), b" ")
    pieces = pieces_by_text.values.dictionary_encode()
    distinct_pieces = pc.replace_substring(pieces.dictionary, ESCAPED_SPACE, b" ")
    distinct_ids = tokenizer.encode(distinct_pieces.cast(pa.large_string()).to_pylist())
    ids_by_piece = pa.array(distinct_ids, pa.large_list(pa.int32())).take(pieces.indices)
    text_starts = ids_by_piece.offsets.take(pieces_by_text.offsets)
    return ids_by_piece.values.to_numpy(), text_starts.to_numpy()
