"""The public names of `coconut_jax.methods` that other packages define.

__init__.pyi can import only from modules of its own package.
"""
# ruff: noqa: F401

from coconut_jax.data.example import Example
from coconut_jax.model.architecture import Architecture
from coconut_jax.model.transformer import Params, Transformer
from coconut_jax.rl.algorithms import register_advantage, register_objective
from coconut_jax.rl.rewards import register_reward
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.thinking.context import Patch, Slot
from coconut_jax.thinking.parallel import think_in_parallel
from coconut_jax.thinking.rollout import Prefill, Rollout, read_text, think
from coconut_jax.thinking.thinker import (
    Lesson,
    Metric,
    Term,
    Thinker,
    Totals,
    compute_cross_entropy,
    text_loss,
)
from coconut_jax.tokens.batching import Batch, Prompt, View
from coconut_jax.tokens.layout import Encoded, Layout, Row
from coconut_jax.tokens.tokenizer import Tokenizer
