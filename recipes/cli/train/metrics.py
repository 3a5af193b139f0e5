"""Rank 0's reports: metrics.jsonl, the trackers, and progress."""

import json
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ...errors import BadInput
from ...machine import installed
from ...suite.results import finite
from .folder import METRICS
from .trackers import TRACKERS, Log, Tracked

VERSION = 1
SECONDS_BETWEEN_LINES = 10


class Metrics(ExitStack):
    def __init__(
        self,
        out: Path,
        steps_done: int,
        steps: int,
        evaluates_first: bool,
        report_to: Sequence[str] = (),
        options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.file = self.enter_context((out / METRICS).open("a+b"))
        self._truncate_after(steps_done, evaluates_first)
        self.logs: dict[str, Log] = {}
        for name in TRACKERS:
            if name in (report_to or filter(installed, ["tensorboard"])):
                self._connect(name, Tracked(out, options or {}, steps_done))
        self.bar = self.enter_context(
            tqdm(total=steps, initial=steps_done, unit="step", disable=None)
        )
        self.steps, self.next_line = steps, 0.0

    def write(self, kind: str, step: int, **values: float) -> None:
        line = {"version": VERSION, "kind": kind, "step": step, **values}
        self.file.write(json.dumps(finite(line)).encode() + b"\n")
        self.file.flush()
        for tracker, log in list(self.logs.items()):
            try:
                log({f"{kind}/{name}": value for name, value in values.items()}, step)
            except Exception as error:  # A tracker's outage must not cost a run.
                del self.logs[tracker]
                self.bar.write(f"{tracker} gets no more metrics: {error!s:.300}", file=sys.stderr)
        text = ", ".join(f"{name} {value:.4g}" for name, value in values.items())
        if kind == "train" and not self.bar.disable:
            self.bar.set_postfix(loss=f"{values['loss']:.4f}", refresh=False)
            self.bar.update()
        elif kind != "train" or step == self.steps or time.monotonic() > self.next_line:
            self.next_line = time.monotonic() + SECONDS_BETWEEN_LINES
            self.bar.write(f"{kind} {step}/{self.steps}: {text}", file=sys.stderr)

    def _connect(self, name: str, run: Tracked) -> None:
        tracker = TRACKERS[name](run)
        try:
            self.logs[name] = tracker.__enter__()
        except Exception as error:  # Each tracker raises kinds of its own.
            raise BadInput(
                f"cannot report to {name}: {error!s:.300}. Check its address and its login, "
                "or give --report-to none."
            ) from None

        @self.push
        def disconnect(*ending: Any) -> None:
            with suppress(Exception):
                tracker.__exit__(*ending)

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
