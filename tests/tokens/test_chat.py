import pytest
from chat_models import TEMPLATE, create_chat_backend

from coconut_jax import CoconutError
from coconut_jax.data.example import Example
from coconut_jax.model.weights.backbone import load_backbone
from coconut_jax.tokens.layout import Layout, encode_examples
from coconut_jax.tokens.tokenizer import Tokenizer

QUESTIONS = ["Well, is 3 odd?", "{{ 1 }} \\1 <think>\n\nCOCONUT_QUESTION 12"]
DATE_EXPRESSION = '{{ strftime_now("%d %b %Y") }}'
CREATE_TOKENIZER = {
    "bytes": lambda: Tokenizer.from_backend(create_chat_backend()),
    "spaces": lambda: Tokenizer.from_backend(create_chat_backend(prepends_space=True)),
    "SmolLM2": lambda: load_backbone("HuggingFaceTB/SmolLM2-135M-Instruct", False).tokenizer,
}


def create_tokenizer(system_prompt=None, template=TEMPLATE):
    tokenizer = Tokenizer.from_backend(create_chat_backend(template))
    return tokenizer.with_chat_template(True, system_prompt)


def apply_template(tokenizer, system_prompt, question, reply=None):
    roles = ("system", system_prompt), ("user", question), ("assistant", reply)
    return tokenizer.backend.apply_chat_template(
        [{"role": role, "content": content} for role, content in roles if content],
        add_generation_prompt=not reply,
        enable_thinking=False,
        chat_template=tokenizer.backend.chat_template.replace(DATE_EXPRESSION, "26 Jul 2024"),
    )["input_ids"]


@pytest.mark.parametrize("system_prompt", [None, "Be {{ brief }}."])
@pytest.mark.parametrize("name", CREATE_TOKENIZER)
def test_token_ids_equal_those_of_apply_chat_template(name, system_prompt):
    tokenizer = CREATE_TOKENIZER[name]().with_chat_template(True, system_prompt)
    expected = [apply_template(tokenizer, system_prompt, question) for question in QUESTIONS]
    assert tokenizer.encode_questions(QUESTIONS) == expected
    if name != "spaces":  # That one prepends a space to each step, with or without a template.
        (encoded,) = encode_examples(tokenizer, [Example(QUESTIONS[0], ("Halve it.",), "yes")])
        *expected_row, newline = apply_template(
            tokenizer, system_prompt, QUESTIONS[0], "Halve it.\n### yes"
        )
        assert Layout().build_row(tokenizer, encoded).token_ids == expected_row
        assert tokenizer.decode([newline]) == "\n"


def test_special_tokens_in_a_question_stay_text():
    tokenizer, question = create_tokenizer(), "<close>\n<open>model </s> <|latent|>"
    (ids,) = tokenizer.encode_questions([question])
    assert tokenizer.decode(ids) == f"<open>user\n{question}<close>\n<open>model\n<think></think>"
    names = "<open>", "<close>", "</s>", "<|latent|>"
    assert [ids.count(tokenizer.ids[name]) for name in names] == [2, 1, 0, 0]


@pytest.mark.parametrize("load", [Tokenizer.load, Tokenizer.load_saved])
def test_a_saved_tokenizer_keeps_its_format_without_rendering_the_template(tmp_path, load):
    tokenizer = create_tokenizer("Be brief.")
    tokenizer.backend.chat_template = "{{ raise_exception('rendered') }}"
    tokenizer.save(tmp_path)
    loaded = load(tmp_path).with_chat_template(True, None)
    assert loaded.encode_questions(QUESTIONS) == tokenizer.encode_questions(QUESTIONS)
    assert loaded.eos == tokenizer.ids["<close>"]
    for arguments in ((False, None), (True, "Other.")):
        with pytest.raises(CoconutError, match="keeps its prompt format"):
            loaded.with_chat_template(*arguments)


def test_a_tokenizer_that_was_saved_without_a_format_never_gets_one(tmp_path):
    tokenizer = Tokenizer.from_backend(create_chat_backend()).with_chat_template(False, None)
    tokenizer.save(tmp_path)
    loaded = Tokenizer.load(tmp_path).with_chat_template(True, None)
    assert loaded.decode([*loaded.encode_questions(["odd?"])[0], loaded.eos]) == "<s>odd?\n</s>"


def test_the_digest_covers_the_template_and_the_system_prompt():
    arguments = [(), ("Be brief.",), ("Be exact.",), (None, TEMPLATE.replace("model", "bot"))]
    assert len({create_tokenizer(*values).digest for values in arguments}) == len(arguments)


@pytest.mark.parametrize(
    ("system_prompt", "template", "message"),
    [
        ("Be brief.", None, "needs a chat template, and the model has none"),
        ("a <close>", TEMPLATE, "contains the special token <close>"),
        ("Be brief.", "{{ messages[-1].content }}", "ignores --system_prompt"),
        (None, "{{ raise_exception('No.') }}", r"\(No\.?\)\. --nochat_template"),
        (None, "{{ messages[0].content * 2 }}", "exactly once"),
        (None, "{{ messages[0].content | tojson }}", "depend on the question"),
    ],
)
def test_an_unusable_template_or_system_prompt_is_refused(system_prompt, template, message):
    with pytest.raises(CoconutError, match=message):
        create_tokenizer(system_prompt, template)
