"""One engine's training loop, for a worker process to run."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.training.cases import Batch, task
from benchmarks.whole_models.workers import Measured
from fusewright.model.copies import nudged

EAGER, INDUCTOR, OURS = "eager", "Inductor", "ours"
NUDGED = "eager, nudged"
"""With 1 or 2 after it, this is eager after a one-ulp change of each weight, one way or the other."""
_BACKENDS = {INDUCTOR: "inductor", OURS: "fusewright"}


class Trainer(Measured):
    """Every engine has PyTorch's fused AdamW, which is the fastest that eager has, so only the model differs."""

    def __init__(self, case: str, engine: str, _: Path) -> None:
        self.model, self._draw, rate = task(case)
        self._batch, self._engine = self._draw(), engine
        self._optimizer = torch.optim.AdamW([p for p in self.model.parameters() if p.requires_grad], rate, fused=True)
        backend = _BACKENDS.get(engine)
        self._forward: Callable[..., Any] = torch.compile(self.model, backend=backend) if backend else self.model

    def call(self, batch: Batch | None = None) -> float:
        with torch.enable_grad():
            loss = self._forward(**batch or self._batch).loss
            loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return float(loss.detach())

    def prepare(self) -> float:
        """Returns the seconds to the end of the first step, and then gets the checked calls over with."""
        start = time.perf_counter()
        self.call()
        first_s = time.perf_counter() - start
        for _ in range(3):  # A classifier is traced again at its second call.
            self.call()
        return first_s

    def losses(self, steps: int, rows: int) -> list[float]:
        """Trains with dropout off, on the same batches in every engine. Each is cut to `rows`, unless that is 0."""
        for layer in self.model.modules():
            if isinstance(layer, torch.nn.Dropout):
                layer.p = 0.0
            if isinstance(getattr(layer, "attention_dropout", None), float):
                layer.attention_dropout = 0.0
        if self._engine.startswith(NUDGED):
            for weight in self.model.parameters():
                moved = nudged(weight.data, None)
                weight.data.copy_(moved if self._engine.endswith("1") else 2 * weight.data - moved)
        torch.manual_seed(1)
        batches = [{name: value[: rows or None] for name, value in self._draw().items()} for _ in range(steps // 4)]
        return [self.call(batch) for batch in batches * 4]
