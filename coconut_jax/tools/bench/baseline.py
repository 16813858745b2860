"""Checks and times the PyTorch baseline. The benchmark imports it in a separate process."""

import copy
import dataclasses
import functools
import gc
import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from coconut_jax.methods.settings import Settings
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.tokens.layout import Row
from coconut_jax.tools.bench.parity import ParityCase
from coconut_jax.tools.bench.timer import time_call, time_calls
from coconut_jax.tools.bench.torch_coconut import TorchCoconut
from coconut_jax.tools.bench.torch_rl import TorchPolicyTrainer
from coconut_jax.tools.bench.workloads import DecodingWorkload
from coconut_jax.training.presets import PAPER

DECODE_BATCH_SIZE = 250


@dataclasses.dataclass
class Baseline:
    """A PyTorch model, with the device and the matmul precision to run it with."""

    model: TorchCoconut
    device: str
    dtype: str

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device, torch.bfloat16, enabled=self.dtype == "bfloat16")

    def train_on_batch(self, optimizer: torch.optim.Optimizer, rows: Sequence[Row]) -> float:
        """Takes one optimizer step on `rows`, and returns the loss before the step."""
        optimizer.zero_grad()
        with self.autocast():
            loss = self.model.compute_loss(rows)
        loss.backward()
        optimizer.step()
        return loss.item()  # Waits for the device.

    def require_parity(self, case: ParityCase) -> None:
        """Raises `CoconutError` unless the model's losses and gradient norms match `case`.

        The check runs in float32 with dropout off, with the tolerances of gpt2_parity.json.
        """
        float32_baseline = Baseline(copy.deepcopy(self.model).eval(), self.device, "float32")
        optimizer, reference = make_optimizer(float32_baseline.model), case.expected

        def require_close(name: str, actual: float, expected: float, **tolerance: float) -> None:
            if not math.isclose(actual, expected, **tolerance):
                raise CoconutError(
                    f"The baseline fails parity: its {name} is {actual}, not {expected}."
                )

        loss = float32_baseline.train_on_batch(optimizer, case.rows)
        require_close("loss", loss, reference["loss"], abs_tol=1e-4)
        norms = {
            name.removeprefix("body."): parameter.grad.double().norm().item()
            for name, parameter in float32_baseline.model.named_parameters()
            if parameter.grad is not None
        }
        total_norm = math.hypot(*norms.values())
        require_close("gradient norm", total_norm, reference["grad_norm"], rel_tol=0.005)
        for name, expected in reference.get("grad_norms", {}).items():
            require_close(f"gradient norm of {name}", norms[name], expected, rel_tol=0.005)
        for expected in reference.get("adamw_losses", [])[1:]:
            loss = float32_baseline.train_on_batch(optimizer, case.rows)
            require_close("loss under AdamW", loss, expected, abs_tol=0.01)


def make_optimizer(model: TorchCoconut) -> torch.optim.AdamW:
    learning_rate, weight_decay = PAPER.learning_rate, PAPER.weight_decay
    return torch.optim.AdamW(
        model.parameters(), learning_rate, weight_decay=weight_decay, fused=True
    )


class Worker:
    """The state of the baseline's process: a model, and the workload that is being timed.

    Each `prepare_` method returns details for the timing, and `time_call` then runs one call.
    """

    def __init__(self) -> None:
        self._run_call: Callable[[int], object] | None = None

    def configure(self, device: str, dtype: str) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise CoconutError(
                "PyTorch cannot use the GPU. Install its CUDA build, or pass --nobaseline."
            )
        transformers.logging.disable_progress_bar()
        self._device, self._dtype = device, dtype

    def load_model(self, model_directory: Path, cases: Sequence[ParityCase]) -> None:
        model = TorchCoconut(model_directory).to(self._device)
        self._baseline = Baseline(model, self._device, self._dtype)
        for case in cases:
            self._baseline.require_parity(case)

    def prepare_training(self, batches: list[list[Row]], try_compile: bool) -> dict[str, Any]:
        """With `try_compile`, selects the faster of eager mode and `torch.compile`.

        On a GPU, and with `try_compile`, every batch runs once first, so no timed shape is new.
        """

        def create_update(use_compile: bool) -> Callable[[list[Row]], object]:
            baseline = self._copy_baseline()
            baseline.model.train()
            if use_compile:
                baseline.model.body.compile(dynamic=True)
            optimizer = make_optimizer(baseline.model)
            update = functools.partial(baseline.train_on_batch, optimizer)
            for rows in batches if try_compile or self._device == "cuda" else ():
                update(rows)
            return update

        tried_ms = [
            time_calls(create_update(use_compile), batches, warmup=0)["ms"]
            for use_compile in ((False, True) if try_compile else ())
        ]
        is_compiled = bool(tried_ms) and tried_ms[1] < tried_ms[0]
        update = create_update(is_compiled)
        self._run_call = lambda index: update(batches[index])
        return {"compiled": is_compiled, "tried_ms": tried_ms}

    def prepare_decoding(self, workload: DecodingWorkload) -> dict[str, Any]:
        model = self._copy_baseline().model.eval().to(getattr(torch, self._dtype))
        self._run_call = lambda _: [
            model.decode(rows, workload.token_count)
            for rows in itertools.batched(workload.rows, DECODE_BATCH_SIZE)
        ]
        return {}

    def prepare_rl(self, batches: list[list[Row]], settings: Settings) -> dict[str, Any]:
        baseline = self._copy_baseline()
        trainer = TorchPolicyTrainer(baseline.model, settings)

        def run_iteration(index: int) -> None:
            with baseline.autocast():
                trainer.run_iteration(batches[index])

        self._run_call = run_iteration
        return {}

    def prepare_generate(self, model_directory: Path, workload: DecodingWorkload) -> dict[str, Any]:
        """Prepares greedy decoding by the `generate` of transformers, in one batch."""
        model = transformers.AutoModelForCausalLM.from_pretrained(
            model_directory, dtype=getattr(torch, self._dtype)
        ).to(self._device)
        prompts = [torch.tensor(row.prompt, device=self._device) for row in workload.rows]
        padded = pad_sequence(prompts, batch_first=True, padding_value=-1, padding_side="left")
        tokens, mask = padded.clamp(min=0), (padded >= 0).long()
        lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), workload.token_count)
        self._run_call = lambda _: model.generate(
            tokens, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths
        ).tolist()
        return {}

    def time_call(self, index: int) -> float:
        assert self._run_call
        return time_call(self._run_call, index)

    def release_workload(self) -> dict[str, Any]:
        """Frees the workload's memory, and returns its peak on a GPU."""
        self._run_call = None
        gc.collect()
        if self._device != "cuda":
            return {"peak_gib": None}
        peak_gib = torch.cuda.max_memory_allocated() / 2**30
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        return {"peak_gib": peak_gib}

    def _copy_baseline(self) -> Baseline:
        return dataclasses.replace(self._baseline, model=copy.deepcopy(self._baseline.model))


WORKER = Worker()
