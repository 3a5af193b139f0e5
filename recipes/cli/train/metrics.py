"""Rank 0's reports: metrics.jsonl, TensorBoard where it is installed, and progress."""

import json
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ...machine import installed
from ...suite.results import finite

NAME = "metrics.jsonl"
VERSION = 1
SECONDS_BETWEEN_LINES = 10


class Metrics:
    def __init__(self, out: Path, steps_done: int, steps: int, evaluates_first: bool) -> None:
        self.file = (out / NAME).open("a+b")
        self._truncate_after(steps_done, evaluates_first)
        self.board: Any = None
        if installed("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(out / "tensorboard", purge_step=steps_done + 1)
        self.bar = tqdm(total=steps, initial=steps_done, unit="step", disable=None)
        self.steps, self.next_line = steps, 0.0

    def write(self, kind: str, step: int, **values: float) -> None:
        line = {"version": VERSION, "kind": kind, "step": step, **values}
        self.file.write(json.dumps(finite(line)).encode() + b"\n")
        self.file.flush()
        if self.board:
            for name, value in values.items():
                self.board.add_scalar(f"{kind}/{name}", value, step)
        text = ", ".join(f"{name} {value:.4g}" for name, value in values.items())
        if kind == "train" and not self.bar.disable:
            self.bar.set_postfix(loss=f"{values['loss']:.4f}", refresh=False)
            self.bar.update()
        elif kind != "train" or step == self.steps or time.monotonic() > self.next_line:
            self.next_line = time.monotonic() + SECONDS_BETWEEN_LINES
            self.bar.write(f"{kind} {step}/{self.steps}: {text}", file=sys.stderr)

    def close(self) -> None:
        self.bar.close()
        self.file.close()
        if self.board:
            self.board.close()

    def _truncate_after(self, steps_done: int, evaluates_first: bool) -> None:
        """Drops the steps after the checkpoint, which will be repeated, and a partial last line."""
        self.file.seek(0)
        kept = 0
        with suppress(ValueError, KeyError, TypeError):
            for line in self.file:
                entry = json.loads(line)
                again = evaluates_first and (entry["kind"], entry["step"]) == ("eval", steps_done)
                if again or entry["step"] > steps_done or not line.endswith(b"\n"):
                    break
                kept += len(line)
        self.file.truncate(kept)
