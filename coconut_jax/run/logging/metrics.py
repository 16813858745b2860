"""metrics.jsonl, the same numbers for TensorBoard, and the logs of a stage's update rule."""

import json
import time
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from coconut_jax.inference import reasoner
from coconut_jax.run.checkpoints import Progress
from coconut_jax.run.directory import RunDirectory
from coconut_jax.run.logging.events import CallbackList, EventKind
from coconut_jax.runtime import hosts, storage
from coconut_jax.runtime.console import log_message


def read_metrics(path: epath.Path) -> list[dict[str, Any]]:
    """Returns the records in `path`, without damaged lines or a last one that a crash truncated."""
    records = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else [], 1):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if isinstance(record, dict) and {"step", "stage"} <= record.keys():
            records.append(record)
        else:
            log_message(f"{path}, line {number}: is damaged, and is left out.")
    return records


def select_validation_metrics(summary: reasoner.Summary) -> dict[str, float]:
    low, high = summary["interval"]
    return {
        "validation_accuracy": summary["accuracy"],
        "validation_low": low,
        "validation_high": high,
        "validation_new_tokens": summary["new_tokens"],
    }


class MetricsWriter:
    """Logs to metrics.jsonl, TensorBoard and the callbacks. Only the first host writes files."""

    def __init__(
        self,
        directory: RunDirectory,
        progress: Progress,
        callbacks: CallbackList,
        log_names: Iterable[str],
    ) -> None:
        """Resumes at `progress`, and drops the later lines, whose updates will be repeated."""
        self._files: dict[str, storage.AppendOnlyFile] = {}
        self._callbacks = callbacks
        if not hosts.is_leader():
            return

        def precedes_checkpoint(record: dict[str, Any]) -> bool:
            is_pending_validation = progress.awaits_validation and "validation_accuracy" in record
            return record["step"] < progress.step or (
                record["step"] == progress.step and not is_pending_validation
            )

        for name in ("metrics", *log_names):
            path = directory.path / f"{name}.jsonl"
            records_to_keep = filter(precedes_checkpoint, read_metrics(path))
            lines = "".join(json.dumps(record) + "\n" for record in records_to_keep)
            self._files[name] = storage.AppendOnlyFile(path, lines.encode())
        events = directory.tensorboard / f"events.out.tfevents.{time.time_ns()}"
        self._files["events"] = storage.AppendOnlyFile(events)
        self._add_event(file_version="brain.Event:2")
        # This makes TensorBoard discard its events after `progress.step`.
        self._add_event(step=progress.step + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, kind: EventKind, step: int, **values: float) -> None:
        self.append("metrics", [{"step": step, **values}])
        if self._files:
            scalars = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
            self._add_event(step=step, summary=Summary(value=scalars))
        self._callbacks.emit(kind, {"step": step, **values})

    def append(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        """Appends `records` to the file `name`.jsonl. Each needs the keys "step" and "stage"."""
        if self._files:
            self._files[name].write("".join(json.dumps(x) + "\n" for x in records).encode())

    def sync(self) -> None:
        for file in self._files.values():
            file.sync()

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def _add_event(self, **fields: Any) -> None:
        RecordWriter(self._files["events"]).write(
            Event(wall_time=time.time(), **fields).SerializeToString()
        )
