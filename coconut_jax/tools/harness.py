"""Registers a run as the model `coconut_jax` of lm-evaluation-harness.

`python -m coconut_jax.tools.harness` is the harness's command line, with that model added.
"""

import collections
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import lm_eval.models  # noqa: F401  It registers the harness's models, unless ours is first.
import numpy as np
from lm_eval.__main__ import cli_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs

from coconut_jax.inference.batches import Batching
from coconut_jax.inference.internals import compute_reply_log_probs
from coconut_jax.inference.probe_inputs import create_examples
from coconut_jax.inference.reasoner import EncodedPrompts
from coconut_jax.inference.tracing import map_reply_tokens
from coconut_jax.methods.catalog import import_method_files
from coconut_jax.run.model import load
from coconut_jax.runtime.environment import set_default_variables
from coconut_jax.runtime.errors import CoconutError, look_up
from coconut_jax.tokens.layout import Encoded, Row

CALL_OPTIONS = ("thoughts", "loops", "exit_threshold", "exit_probability")
IGNORED_ARGUMENTS = ("batch_size", "max_batch_size", "device")  # The harness always passes these.


@register_model("coconut_jax")
class HarnessModel(LM):
    """A run for `lm_eval.simple_evaluate`. Each request's context is a question.

    Args:
        workdir, mesh: As for `load`.
        output: The field of `Reply` that a generation task gets: "answer" or "text".
        method_file: The Python file that registers the run's method.
        options: Those of `CALL_OPTIONS`, as for `ask`.
    """

    def __init__(
        self,
        workdir: str,
        *,
        output: str = "answer",
        method_file: str | None = None,
        mesh: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        options = {name: x for name, x in options.items() if name not in IGNORED_ARGUMENTS}
        if unknown := options.keys() - CALL_OPTIONS:
            raise CoconutError(
                f"Unknown model argument {min(unknown)!r}. "
                f"Choose from: workdir, output, method_file, mesh, {', '.join(CALL_OPTIONS)}."
            )
        self._output = look_up("output", output, {"answer": "answer", "text": "text"})
        import_method_files([method_file] if method_file else [])
        self._model = load(workdir, mesh=mesh)
        with self._model.use_mesh():
            self._reasoner = self._model.create_reasoner(
                batching=Batching(bucket_shapes=True), **options
            )

    def generate_until(self, requests: list[Instance]) -> list[str]:
        """Returns each greedy reply's `output`, up to the first of the request's stop strings."""
        context = self._model.config.architecture.context
        indices_by_limit, outputs = collections.defaultdict(list), [""] * len(requests)
        options = [normalize_gen_kwargs(x.args[1], self._reasoner.max_new_tokens) for x in requests]
        for index, values in enumerate(options):
            if values["do_sample"]:
                raise CoconutError("The task sets do_sample. Pass --gen_kwargs do_sample=False.")
            indices_by_limit[min(values["max_gen_toks"], context)].append(index)
        with self._model.use_mesh():
            for limit, indices in indices_by_limit.items():
                prompts = self._encode_prompts([requests[index].args[0] for index in indices])
                replies, _ = self._reasoner.generate_replies(prompts._replace(max_new_tokens=limit))
                for index, reply in zip(indices, replies, strict=True):
                    outputs[index] = getattr(reply, self._output)
                    for stop in filter(None, options[index]["until"]):
                        outputs[index] = outputs[index].partition(stop)[0]
        return outputs

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        """Scores each continuation as the answer, after the thoughts and the greedy reasoning.

        As is usual in the harness, no <eos> is scored after it.
        """
        tokenizer, mark = self._reasoner.tokenizer, self._reasoner.layout.answer_mark.strip()
        (mark_ids,) = tokenizer.encode([mark])
        # Training tokenizes the mark and the answer together too.
        encoded = tokenizer.encode([f"{mark} {request.args[1].strip()}" for request in requests])
        answers = [ids[len(mark_ids) :] for ids in encoded]
        contexts = [request.args[0] for request in requests]
        index_by_context = {context: i for i, context in enumerate(dict.fromkeys(contexts))}
        indices = [index_by_context[context] for context in contexts]
        with self._model.use_mesh():
            prompts = self._encode_prompts(list(index_by_context))
            decoded, _ = self._reasoner.decode_greedily(prompts, None)
            prefixes, greedy_answers = zip(
                *(self._split_reply(x[x >= 0].tolist(), mark_ids) for x in decoded.tokens),
                strict=True,
            )
            replies = [prefixes[i] + answer for i, answer in zip(indices, answers, strict=True)]
            log_probs = self._compute_log_probs([prompts.rows[i] for i in indices], replies)
            log_probs -= self._compute_log_probs(prompts.rows, prefixes)[indices]
        return [
            (float(log_prob), greedy_answers[index][: len(answer)] == answer)
            for log_prob, index, answer in zip(log_probs, indices, answers, strict=True)
        ]

    def loglikelihood_rolling(self, requests: list[Instance]) -> NoReturn:
        raise CoconutError(
            "A run answers questions, and has no perplexity. Choose a task whose output_type is "
            "generate_until, multiple_choice or loglikelihood."
        )

    def _encode_prompts(self, contexts: Sequence[str]) -> EncodedPrompts:
        return self._reasoner.encode_prompts(create_examples(contexts))

    def _split_reply(self, tokens: list[int], mark_ids: list[int]) -> tuple[list[int], list[int]]:
        """Splits `tokens` after their last answer mark. Without one, the reasoning is empty."""
        for end in range(len(tokens), len(mark_ids) - 1, -1):
            if tokens[end - len(mark_ids) : end] == mark_ids:
                return tokens[:end], tokens[end:]
        reasoner = self._reasoner
        return reasoner.layout.arrange(reasoner.tokenizer, Encoded([], [], mark_ids)).target, []

    def _compute_log_probs(self, rows: Sequence[Row], replies: Sequence[list[int]]) -> np.ndarray:
        log_probs = map_reply_tokens(compute_reply_log_probs, self._reasoner, rows, None, replies)
        return log_probs.astype(np.float64)


if __name__ == "__main__":
    set_default_variables()
    try:
        cli_evaluate()
    except CoconutError as error:
        sys.exit(f"Error: {error}")
