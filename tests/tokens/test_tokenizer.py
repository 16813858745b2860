from unittest import mock

import pytest
import tokenizers
import transformers
from helpers import CHARACTER_VOCABULARY, save_checkpoint
from hypothesis import example, given
from hypothesis import strategies as st

from coconut_jax import CoconutError
from coconut_jax.data.example import Example
from coconut_jax.model.weights.backbone import load_backbone
from coconut_jax.tokens import corpus
from coconut_jax.tokens.corpus import Corpus
from coconut_jax.tokens.layout import Encoded, encode_examples
from coconut_jax.tokens.tokenizer import Tokenizer

WORD_TOKENIZER = Tokenizer.from_words(["Tom is a terpus. Every terpus is a zumpus.\n"])
PHRASE_TOKENIZER = Tokenizer.from_words(["Tom is a terpus, 1.\n"], phrases=[" is a"])


@given(st.text())
@example("<|latent|> <|endoftext|> <|start-latent|> <0x41>")
@example(" two  spaces\n\n and a café_1\n")
def test_any_text_round_trips_and_never_encodes_to_a_marker(text):
    (ids,) = WORD_TOKENIZER.encode([text], special_tokens=True)
    assert WORD_TOKENIZER.decode(ids) == text
    assert not {
        WORD_TOKENIZER.start,
        WORD_TOKENIZER.end,
        WORD_TOKENIZER.latent,
        WORD_TOKENIZER.eos,
    } & set(ids)


def test_a_word_has_the_same_token_at_any_position():
    (tom,), (terpus,), line = WORD_TOKENIZER.encode(
        ["Tom", "terpus", "Tom is a terpus. Every terpus"]
    )
    assert (line[0], line[-1], line.count(terpus)) == (tom, terpus, 2)


def test_separately_encoded_lines_decode_to_their_concatenation():
    first, second = WORD_TOKENIZER.encode(["Tom is a terpus.\n", "### Tom"])
    assert WORD_TOKENIZER.decode(first + second) == "Tom is a terpus.\n### Tom"


TEXTS = st.lists(
    st.sampled_from([*"a 1_.,#<'\n\t\x1c\0é", " is a", " Tom", " terpus"]), max_size=8
).map("".join)


@given(
    st.lists(st.builds(Example, TEXTS, st.lists(TEXTS, max_size=2).map(tuple), TEXTS), max_size=5)
)
@example([Example("<|endoftext|> <0x41> is about", ("is is a a", "a\n a", "a  a "), "")])
def test_bulk_encoding_agrees_with_encoding_each_text(examples):
    with mock.patch.object(corpus, "BULK_CHUNK_SIZE", 2):
        actual = Corpus.from_examples(PHRASE_TOKENIZER, examples)
    expected = list(encode_examples(PHRASE_TOKENIZER, examples))
    assert [actual[index] for index in range(len(actual))] == expected


def test_a_byte_pair_tokenizer_is_not_encoded_in_bulk():
    backend = transformers.GPT2Tokenizer(vocab=CHARACTER_VOCABULARY, merges=[])
    assert not Tokenizer.from_backend(backend).is_word_tokenizer


@pytest.mark.parametrize("load", [Tokenizer.load, Tokenizer.load_saved])
def test_a_saved_tokenizer_gives_the_same_ids(tmp_path, load):
    WORD_TOKENIZER.save(tmp_path)
    loaded, texts = load(tmp_path), ["Tom is a <|latent|> wumpus.\n"]
    assert loaded.backend.get_vocab() == WORD_TOKENIZER.ids
    assert loaded.is_word_tokenizer
    assert loaded.encode(texts) == WORD_TOKENIZER.encode(texts)
    assert (loaded.start, loaded.eos, len(loaded.added_ids)) == (
        WORD_TOKENIZER.start,
        WORD_TOKENIZER.eos,
        0,
    )


def test_a_corpus_stores_the_largest_token_id_without_overflow():
    for size in (2**16, 2**16 + 1):
        example = Encoded([size - 1], [[0]], [size - 2])
        assert Corpus.from_encoded(range(size), [example])[0] == example


def test_a_bos_precedes_a_question_and_no_eos_follows_it():
    backend = transformers.GPT2Tokenizer(vocab=CHARACTER_VOCABULARY, merges=[])
    backend.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="! $A <|endoftext|>", special_tokens=[("!", 0), ("<|endoftext|>", 90)]
    )
    assert Tokenizer.from_backend(backend).encode(["A"], special_tokens=True) == [[0, 32]]


def test_encode_rejects_a_single_string(backbone):
    with pytest.raises(CoconutError, match="list of texts"):
        backbone.tokenizer.encode("a string")


def test_a_tokenizer_that_drops_spaces_is_rejected(backbone, tmp_path):
    save_checkpoint(tmp_path, backbone)
    vocabulary = {token: index for token, index in CHARACTER_VOCABULARY.items() if token != "Ġ"}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(tmp_path)
    with pytest.raises(CoconutError, match="into 'Tomhas"):
        load_backbone(str(tmp_path))
