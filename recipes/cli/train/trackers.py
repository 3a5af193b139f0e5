"""Sends a run's metrics to TensorBoard, Weights & Biases or MLflow.

Each is set up by its own variables, under the names that transformers' Trainer uses.
"""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...files import write_atomically

Log = Callable[[Mapping[str, float], int], None]


@dataclass(frozen=True)
class Tracked:
    out: Path
    options: Mapping[str, Any]
    steps_done: int

    def earlier_id(self, tracker: str) -> str | None:
        """A resumed run goes on under the id that it had."""
        file = self.out / f".{tracker}-id"
        return file.read_text() if self.steps_done and file.exists() else None

    def keep_id(self, tracker: str, identifier: str) -> None:
        write_atomically(self.out / f".{tracker}-id", identifier)


@contextmanager
def _tensorboard(run: Tracked) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    def log(values: Mapping[str, float], step: int) -> None:
        for name, value in values.items():
            board.add_scalar(name, value, step)

    with SummaryWriter(run.out / "tensorboard", purge_step=run.steps_done + 1) as board:
        yield log


@contextmanager
def _wandb(run: Tracked) -> Iterator[Log]:
    import wandb

    with wandb.init(
        project=os.getenv("WANDB_PROJECT", "torchkiln"),
        name=os.getenv("WANDB_NAME", run.out.name),
        dir=os.getenv("WANDB_DIR", run.out),
        id=run.earlier_id("wandb"),
        resume="allow",
    ) as remote:
        run.keep_id("wandb", remote.id)
        remote.config.update(dict(run.options), allow_val_change=True)
        # Its own counter cannot go back to a checkpoint.
        remote.define_metric("*", step_metric="step")
        yield lambda values, step: remote.log({**values, "step": step})


@contextmanager
def _mlflow(run: Tracked) -> Iterator[Log]:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    client = MlflowClient()
    if not (identifier := run.earlier_id("mlflow")):
        name = os.getenv("MLFLOW_EXPERIMENT_NAME", "torchkiln")
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name)
        identifier = client.create_run(experiment, run_name=run.out.name).info.run_id
        run.keep_id("mlflow", identifier)
        options = [Param(key, str(value)[:500]) for key, value in run.options.items()]
        client.log_batch(identifier, params=options)

    def log(values: Mapping[str, float], step: int) -> None:
        now = int(time.time() * 1000)
        metrics = [Metric(name, value, now, step) for name, value in values.items()]
        client.log_batch(identifier, metrics)

    client.update_run(identifier, "RUNNING")
    status = "FAILED"
    try:
        yield log
        status = "FINISHED"
    finally:
        client.set_terminated(identifier, status)


TRACKERS: dict[str, Callable[[Tracked], AbstractContextManager[Log]]] = {
    "tensorboard": _tensorboard,
    "wandb": _wandb,
    "mlflow": _mlflow,
}
