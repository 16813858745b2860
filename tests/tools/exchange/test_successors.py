"""Imports synthetic CODI, PCCoT and SIM-CoT checkpoints, and compares the outputs with PyTorch."""

import copy
import json
import re

import numpy as np
import pytest
import tokenizers
import transformers

import coconut_jax
from coconut_jax import CoconutError
from coconut_jax.data.example import Example
from coconut_jax.methods import pccot
from coconut_jax.methods.codi import AuthorsLayout
from coconut_jax.tokens.layout import encode_examples

torch = pytest.importorskip("torch")
import safetensors.torch  # noqa: E402

VOCABULARY_SIZE, WIDTH, RANK = 257, 16, 4
QUESTION = "Is 3+4 odd?"
SIZES = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
SIZES |= {"max_position_embeddings": 48, "bos_token_id": None, "eos_token_id": 256}
FAMILIES = {"gpt2": {}, "llama": {"intermediate_size": 24, "tie_word_embeddings": True}}
LORA_TARGETS = ("c_attn", "c_fc", "c_proj", "q_proj", "v_proj", "down_proj")


class TorchReference:
    """A PyTorch `base` with extra tokens, and `model`, a copy with random LoRA adapters merged."""

    def __init__(self, directory, family, added_token_count):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
        self.base = (
            transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
        )
        for parameter in self.base.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
        self.base.save_pretrained(directory)
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        vocabulary = {token: i for i, token in enumerate([*alphabet, "<|endoftext|>"])}
        self.tokenizer = transformers.GPT2Tokenizer(vocab=vocabulary, merges=[])
        self.tokenizer.save_pretrained(directory)
        self.base.resize_token_embeddings(
            VOCABULARY_SIZE + added_token_count, mean_resizing=False
        ).weight[VOCABULARY_SIZE:].normal_(0, 0.1)
        self.directory, self.model, self.adapters = str(directory), copy.deepcopy(self.base), {}
        for name, module in self.model.named_modules():
            if name.endswith(LORA_TARGETS):
                weight = module.weight.T if family == "gpt2" else module.weight
                lora_a, lora_b = (
                    0.1 * torch.randn(RANK, weight.shape[1]),
                    0.1 * torch.randn(len(weight), RANK),
                )
                weight += 32 / RANK * lora_b @ lora_a
                self.adapters[name] = lora_a, lora_b
        self.embeddings = self.model.get_input_embeddings().weight

    def compute_states(self, inputs):
        return self.model.base_model(inputs_embeds=torch.stack(inputs)[None])[0][0]

    def assert_run_matches(self, workdir, inputs, thoughts):
        """Asserts that the run has these `thoughts`, and generates what follows `inputs`."""
        imported, generated = coconut_jax.load(workdir), []
        np.testing.assert_allclose(
            imported.thoughts([QUESTION])[0], torch.stack(thoughts), atol=1e-3
        )
        for _ in range(4):
            generated.append(int(self.model.lm_head(self.compute_states(inputs)[-1]).argmax()))
            inputs.append(self.embeddings[generated[-1]])
        assert max(generated) < VOCABULARY_SIZE - 1
        assert imported.ask([QUESTION])[0].text.startswith(self.tokenizer.decode(generated))


def make_codi_state_dict(reference):
    projection = torch.nn.Sequential(
        torch.nn.Dropout(0),
        torch.nn.Linear(WIDTH, WIDTH),
        torch.nn.GELU(),
        torch.nn.Linear(WIDTH, WIDTH),
    )
    projection.add_module("ln", torch.nn.LayerNorm(WIDTH))
    state = reference.base.state_dict()
    for module, (lora_a, lora_b) in reference.adapters.items():
        for key in {f"{module}.weight", f"{module}.bias"} & state.keys():
            state[key.replace(module, f"{module}.base_layer")] = state.pop(key)
        state |= {
            f"{module}.lora_A.default.weight": lora_a,
            f"{module}.lora_B.default.weight": lora_b,
        }
    state = {f"codi.base_model.model.{name}": x.clone() for name, x in state.items()}
    return state | projection.state_dict(prefix="prj."), projection.requires_grad_(False)


@pytest.mark.parametrize("family", FAMILIES)
def test_imported_codi_and_codi_based_sim_cot_match_pytorch(tmp_path, family):
    reference = TorchReference(tmp_path / "base", family, added_token_count=3)
    state, projection = make_codi_state_dict(reference)
    (tmp_path / "checkpoint").mkdir()
    if family == "gpt2":
        torch.save(state, tmp_path / "checkpoint/pytorch_model.bin")
    else:
        state["decoder.model.norm.weight"] = torch.ones(WIDTH)
        safetensors.torch.save_file(state, tmp_path / "checkpoint/model.safetensors")
    result = coconut_jax.import_run(
        tmp_path / "run", tmp_path / "checkpoint", model=reference.directory, thoughts=3
    )
    assert (result["method"], result["thoughts"]) == ("codi", 3)
    inputs = [*reference.embeddings[[*reference.tokenizer.encode(QUESTION), VOCABULARY_SIZE + 1]]]
    for _ in range(3):
        inputs.append(projection(reference.compute_states(inputs)[-1]))
    reference.assert_run_matches(
        tmp_path / "run", [*inputs, reference.embeddings[VOCABULARY_SIZE + 2]], inputs[-3:]
    )


def write_pccot_configs_and_make_state_dict(reference, directory):
    token_ids, untrained = (
        [VOCABULARY_SIZE, VOCABULARY_SIZE + 1, VOCABULARY_SIZE + 2, VOCABULARY_SIZE + 3, 256],
        reference.embeddings.clone(),
    )
    untrained[token_ids] = 9
    state = {}
    for embedding_name in ("transformer.wte", "lm_head"):
        state[f"{embedding_name}.token_adapter.base_layer.weight"] = untrained.clone()
        state[f"{embedding_name}.token_adapter.trainable_tokens_delta"] = reference.embeddings[
            token_ids
        ]
    for module, (lora_a, lora_b) in reference.adapters.items():
        state |= {f"{module}.lora_A.weight": lora_a, f"{module}.lora_B.weight": lora_b}
    settings = {
        "adapter_config": {
            "lora_alpha": 32,
            "trainable_token_indices": {"wte": token_ids},
            "target_modules": LORA_TARGETS,
        },
        "config": {"num_iterations": 2},
        "pccot_args": {"num_latent_tokens": 4, "answer_prompt": "So:"},
    }
    directory.mkdir()
    for name, content in settings.items():
        (directory / f"{name}.json").write_text(json.dumps(content))
    return {f"base_model.model.{name}": x for name, x in state.items()}


def test_imported_pccot_matches_pytorch(tmp_path):
    reference = TorchReference(tmp_path / "base", "gpt2", added_token_count=4)
    state = write_pccot_configs_and_make_state_dict(reference, tmp_path / "checkpoint")
    safetensors.torch.save_file(state, tmp_path / "checkpoint/adapter_model.safetensors")
    result = coconut_jax.import_run(
        tmp_path / "run", tmp_path / "checkpoint", model=reference.directory
    )
    assert (result["method"], result["thoughts"]) == ("pccot", 4)
    prompt, thoughts = (
        [*reference.embeddings[[*reference.tokenizer.encode(QUESTION), VOCABULARY_SIZE]]],
        [reference.embeddings[VOCABULARY_SIZE + 2]] * 4,
    )
    for _ in range(2):
        thoughts = [*reference.compute_states(prompt + thoughts)[-5:-1]]
    suffix = reference.embeddings[[VOCABULARY_SIZE + 1, *reference.tokenizer.encode("So:")]]
    reference.assert_run_matches(tmp_path / "run", [*prompt, *thoughts, *suffix], thoughts)


@pytest.mark.parametrize("method", ["codi", "pccot"])
def test_error_names_any_missing_or_unexpected_key(tmp_path, method):
    reference, file = (
        TorchReference(tmp_path / "base", "gpt2", added_token_count=4),
        tmp_path / "checkpoint/weights.safetensors",
    )
    pccot_state = write_pccot_configs_and_make_state_dict(reference, file.parent)
    complete_state = pccot_state if method == "pccot" else make_codi_state_dict(reference)[0]
    required_keys = [
        name for name in complete_state if "lm_head" not in name and "wte.weight" not in name
    ]
    cases = {name: {k: x for k, x in complete_state.items() if k != name} for name in required_keys}
    cases |= {
        name: complete_state | {name: torch.ones(1)}
        for name in ("stray.bias", f"{required_keys[0]}.extra")
    }
    for name, state in cases.items():
        safetensors.torch.save_file(state, file)
        short_name = re.sub(
            r"^.*?(model\.transformer\.)|\.default|(?<!adapter)\.base_layer", "", name
        )
        with pytest.raises(CoconutError, match=re.escape(short_name)):
            coconut_jax.import_run(tmp_path / "run", file, model=reference.directory, thoughts=4)
    assert not (tmp_path / "run").exists()


def test_the_answer_of_an_imported_codi_is_its_last_number():
    texts = "The answer is: 1,250", "3 The answer is: -0.5.", "The answer is: no"
    assert [AuthorsLayout().extract_answer_text(text).strip() for text in texts] == [
        "1250",
        "-0.5",
        "no",
    ]


def test_only_an_imported_codi_collapses_spaces_in_the_question(backbone):
    tokenizer = backbone.tokenizer
    (example,) = encode_examples(tokenizer, [Example("Well,  is 3 odd?", (), "yes")])
    prompts = [
        layout_class().arrange(tokenizer, example).prompt
        for layout_class in (AuthorsLayout, pccot.AuthorsLayout)
    ]
    assert list(map(tokenizer.decode, prompts)) == ["Well, is 3 odd?", "Well,  is 3 odd?"]
