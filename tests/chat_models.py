"""Small tokenizers with chat templates."""

import string

import tokenizers
import transformers
from helpers import TEXTS

# It has Qwen3's empty think block, and states the date as Llama 3.2's template does.
TEMPLATE = """\
{% for message in messages %}
{% if message.role == "system" %}
<open>system {{ strftime_now("%d %b %Y") }}
{{ message.content }}<close>
{% elif message.role == "user" %}
<open>user
{{ message.content }}<close>
{% else %}
<open>model
<think></think>{{ message.content }}<close>
{% endif %}
{% endfor %}
{% if add_generation_prompt %}
<open>model
{{ "<think></think>" if enable_thinking is false }}{% endif %}"""


def create_chat_backend(template=TEMPLATE, prepends_space=False):
    """Returns a tokenizer with a BOS, whose end-of-text token is not the one that ends a turn.

    With `prepends_space`, it adds a space only at the start of a text, as Llama 2's does.
    """
    encoder = tokenizers.Tokenizer(tokenizers.models.BPE())
    if prepends_space:
        encoder.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        encoder.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
        alphabet = list(string.printable)
    else:
        encoder.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        encoder.decoder = tokenizers.decoders.ByteLevel()
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        initial_alphabet=alphabet,
        special_tokens=["<s>", "</s>", "<open>", "<close>"],
        show_progress=False,
    )
    encoder.train_from_iterator([*TEXTS, "user\nmodel\nsystem 26 Jul 2024\nBe brief."], trainer)
    encoder.add_tokens(["<think>", "</think>"])
    encoder.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 0)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=encoder, eos_token="</s>", chat_template=template
    )
