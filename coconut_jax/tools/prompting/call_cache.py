"""Caches every model call and its completion in calls.jsonl, so that no call is repeated."""

import collections
import contextlib
import itertools
import json
from collections.abc import Sequence

from etils import epath

from coconut_jax.runtime import storage
from coconut_jax.runtime.console import create_progress_bar
from coconut_jax.tools.prompting.calls import Call, CompleteCalls, Completion

# The maximum number of texts generated between two saves, unless one call has more samples.
MAX_TEXTS_PER_SAVE = 256


class CallCache:
    def __init__(self, path: epath.Path, complete_calls: CompleteCalls, model_key: str) -> None:
        """Opens the cache file at `path`.

        Args:
            complete_calls: Runs the model on uncached calls. The calls of one batch differ only in
                their `request` and `reply_prefix`.
            model_key: Identifies the weights and everything else that determines a completion.
                Completions with another key stay in the file, and are not used.
        """
        self._complete_calls, self._model_key = complete_calls, model_key
        self._completions, lines = dict[str, Completion](), []
        for line in path.read_bytes().splitlines() if path.exists() else []:
            # A killed process may have left a truncated line.
            with contextlib.suppress(ValueError, KeyError, TypeError):
                record = json.loads(line)
                call_key, completion = json.dumps(record["call"]), Completion(**record["reply"])
                if record.get("model") == model_key:
                    self._completions[call_key] = completion
                lines.append(line + b"\n")
        self._log = storage.AppendOnlyFile(path, b"".join(lines))

    def __call__(self, calls: Sequence[Call]) -> list[Completion]:
        """Returns the completion of each of `calls`, and runs the model only on uncached ones."""
        groups = collections.defaultdict(list)
        for call in dict.fromkeys(c for c in calls if _make_call_key(c) not in self._completions):
            groups[call._replace(request="", reply_prefix="")].append(call)
        call_count = sum(map(len, groups.values()))
        with create_progress_bar("prompting", call_count, "call", delay=5) as bar:
            for template, group in groups.items():
                batch_size = 2 ** (max(MAX_TEXTS_PER_SAVE // template.samples, 1).bit_length() - 1)
                for batch in itertools.batched(group, batch_size):
                    self._complete_and_save(batch)
                    bar.update(len(batch))
        return [self._completions[_make_call_key(call)] for call in calls]

    def _complete_and_save(self, calls: Sequence[Call]) -> None:
        for call, completion in zip(calls, self._complete_calls(calls), strict=True):
            self._completions[_make_call_key(call)] = completion
            record = {
                "model": self._model_key,
                "call": call.to_record(),
                "reply": completion._asdict(),
            }
            self._log.write(f"{json.dumps(record)}\n".encode())
        self._log.sync()

    def close(self) -> None:
        self._log.close()


def _make_call_key(call: Call) -> str:
    return json.dumps(call.to_record())
