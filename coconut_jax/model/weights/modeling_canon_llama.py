"""A Llama with causal convolutions before its query, key and value projections, in PyTorch.

`export` copies this file beside such a model, where transformers loads it with
`trust_remote_code=True`. So it imports nothing else, and its docstrings give the tensors' shapes.
"""

import functools
from typing import Any

import torch
import transformers

PROJECTIONS = "qkv"
Keywords = dict[str, Any]


class CanonLlamaConfig(transformers.LlamaConfig):
    model_type = "canon_llama"


class CausalConvolution(torch.nn.Module):
    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(size, width))

    def forward(self, window: torch.Tensor) -> torch.Tensor:
        """Maps a result of `gather_window` to (batch, token, width)."""
        return window[:, :, 0] + (self.weight * window).sum(2)


class CanonLlamaForCausalLM(transformers.LlamaForCausalLM):
    """Llama, with hooks that convolve the attention's input once for each projection."""

    config_class = CanonLlamaConfig

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.model.register_forward_pre_hook(_forward_token_mask, with_kwargs=True)
        for layer in self.model.layers:
            attention: Any = layer.self_attn
            attention.register_forward_pre_hook(_apply_convolutions, with_kwargs=True)
            for index, name in enumerate(PROJECTIONS):
                convolution = CausalConvolution(config.convolution_width, config.hidden_size)
                attention.add_module(f"{name}_conv", convolution)
                getattr(attention, f"{name}_proj").register_forward_pre_hook(
                    functools.partial(_select_projection_input, index)
                )


def gather_window(
    inputs: torch.Tensor, token_mask: torch.Tensor, token_count: int, size: int
) -> torch.Tensor:
    """Returns the input of each of the last `token_count` tokens, and of the tokens before it.

    Args:
        inputs: (batch, position, width), with the cached positions.
        token_mask: (batch, position), which is 0 at padding. A window skips those positions.
        token_count: The number of positions that are not cached.
        size: The number of inputs in a window.

    Returns:
        (batch, token, lag, width), with zeros before a row's first token.
    """
    token_mask = token_mask.to(inputs.device, torch.long)
    position_by_rank = token_mask.argsort(dim=1, descending=True, stable=True)
    lags = torch.arange(size, device=inputs.device)
    ranks = token_mask.cumsum(1)[:, -token_count:, None] - 1 - lags
    rows = torch.arange(len(inputs), device=inputs.device)[:, None, None]
    return inputs[rows, position_by_rank[rows, ranks.clamp(min=0)]] * (ranks >= 0)[..., None]


def _forward_token_mask(_: Any, arguments: tuple, keywords: Keywords) -> tuple[tuple, Keywords]:
    """Passes `attention_mask` on as `token_mask`, since the layers get only the causal mask."""
    mask = arguments[1] if len(arguments) > 1 else keywords.get("attention_mask")
    if mask is not None and len(mask.shape) != 2:
        raise ValueError(
            "The convolutions need an attention_mask of shape (batch, position), and so a dynamic "
            f"cache. This mask has shape {tuple(mask.shape)}."
        )
    return arguments, keywords | {"token_mask": mask}


def _apply_convolutions(
    attention: Any, arguments: tuple, keywords: Keywords
) -> tuple[tuple, Keywords]:
    """Replaces `hidden_states` by its convolutions, concatenated along the last axis."""
    inputs, token_mask = keywords["hidden_states"], keywords.pop("token_mask")
    token_count = inputs.shape[1]
    # The cache's keyword depends on the version of transformers.
    for cache in (x for x in keywords.values() if isinstance(x, transformers.Cache)):
        inputs = _extend_cached_inputs(cache, attention, inputs)
    if token_mask is None:
        token_mask = torch.ones(inputs.shape[:2])
    window = gather_window(inputs, token_mask, token_count, attention.config.convolution_width)
    outputs = [getattr(attention, f"{name}_conv")(window) for name in PROJECTIONS]
    return arguments, keywords | {"hidden_states": torch.cat(outputs, -1)}


def _extend_cached_inputs(cache: Any, attention: Any, inputs: torch.Tensor) -> torch.Tensor:
    """Appends `inputs`, (batch, token, width), to `cache`, and returns those of all positions.

    They are the keys of extra layers, so the cache reorders and crops them with the real keys.
    """
    index = attention.config.num_hidden_layers + attention.layer_idx
    while len(cache.layers) <= index:
        cache.layers.append(transformers.DynamicLayer())
    keys, _ = cache.layers[index].update(inputs[:, None], inputs[:, None, :, :1])
    return keys[:, 0]


def _select_projection_input(index: int, _: Any, arguments: tuple) -> torch.Tensor:
    return arguments[0].chunk(len(PROJECTIONS), -1)[index]
