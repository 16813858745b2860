"""A PyTorch reference for the methods' losses, without batching or a KV cache."""

import jax
import numpy as np
import pytest
import transformers
from helpers import create_small_backbone, save_checkpoint, to_named_tensors

from coconut_jax.data.example import Example
from coconut_jax.model.transformer import Transformer
from coconut_jax.thinking.thinker import compute_param_shapes
from coconut_jax.tokens.layout import encode_examples

torch = pytest.importorskip("torch")
functional = torch.nn.functional

NUMERIC_EXAMPLES = [
    Example("is 3 odd?", (), "3"),
    Example("Well, is 4 odd?", ("Halve it",), "1 2"),
    Example("is 17 odd?", ("See what is left", "Halve it", "See it", "Halve"), "8"),
]
BACKBONE = create_small_backbone()
MODEL, TOKENIZER = Transformer(BACKBONE.architecture), BACKBONE.tokenizer
ENCODED_EXAMPLES = list(encode_examples(TOKENIZER, NUMERIC_EXAMPLES))


def sample_params(thinker):
    rng = np.random.default_rng(1)
    shapes = compute_param_shapes(thinker, BACKBONE.architecture)
    return (
        jax.tree.map(lambda x: np.float32(0.3 * rng.normal(size=x.shape)), shapes) | BACKBONE.params
    )


class TorchReference:
    """Hugging Face's PyTorch GPT-2, loaded with the JAX weights `params`."""

    def __init__(self, params, directory):
        save_checkpoint(directory, BACKBONE._replace(params=params))
        self.model = transformers.GPT2LMHeadModel.from_pretrained(directory).eval()

    def embed(self, tokens):
        return list(self.model.transformer.wte(torch.tensor(tokens, dtype=torch.long)))

    def compute_states(self, inputs, first_position=0):
        """Returns each layer's input, followed by the output of the final norm."""
        positions = first_position + torch.arange(len(inputs))[None]
        output = self.model.transformer(
            inputs_embeds=torch.stack(inputs)[None],
            position_ids=positions,
            output_hidden_states=True,
        )
        return torch.cat(output.hidden_states)

    def compute_losses(self, states, target):
        logits = self.model.lm_head(states[-1, -len(target) - 1 : -1])
        return functional.cross_entropy(logits, torch.tensor(target), reduction="none")

    def compute_inputs(self, question, thought_count, feedback=lambda x: x):
        """Returns the embeddings of `question` and <bot>, followed by the thoughts."""
        inputs = self.embed([*question, TOKENIZER.start])
        for _ in range(thought_count):
            inputs.append(feedback(self.compute_states(inputs)[-1, -1]))
        return inputs

    def assert_gradients_match(self, grads):
        actual_grads = to_named_tensors({name: grads[name] for name in BACKBONE.params})
        for name, parameter in self.model.transformer.named_parameters():
            assert_close(actual_grads.pop(name), parameter.grad)
        assert not actual_grads


def assert_close(actual, expected):
    assert np.linalg.norm(actual - expected.numpy()) < 1e-3 * np.linalg.norm(expected) > 0


def assert_terms_and_backpropagate(actual, expected, weights=None):
    """Compares the loss terms and their weighted sum, then backpropagates the PyTorch sum."""
    total = sum(value * (weights or {}).get(name, 1) for name, value in expected.items())
    assert actual.terms == pytest.approx({name: x.item() for name, x in expected.items()}, abs=2e-5)
    assert actual.loss == pytest.approx(total.item(), abs=1e-4)
    total.backward()
