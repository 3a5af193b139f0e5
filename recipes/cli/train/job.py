"""A training run: prepare, resume, step, evaluate, checkpoint, export."""

import math
import signal
import sys
from contextlib import ExitStack, closing
from dataclasses import replace

import torch
import transformers

from ... import machine
from ...errors import BadInput, Failed, NotRun
from ...models.base import count_targets
from ...ranks.world import World
from ...training import checkpoint
from ...training.optimization import Optimization
from ...training.precision import fastest_mixed
from ...training.trainer import Trainer
from . import folder, record
from .data.batches import Batches
from .data.labels import in_class_order
from .data.prepare import describe, prepare
from .data.store import TokenStore
from .metrics import Metrics
from .profiling import Profiler
from .request import STOP_SIGNALS, JobRequest
from .source import ModelSource

# fp16 skips a step that overflows and halves its loss scale. This many in a row is divergence.
MAX_OVERFLOWS_IN_A_ROW = 30


class Job:
    def __init__(self, request: JobRequest, world: World) -> None:
        self.request, self.world, self.out = request, world, request.out
        self.signal_received = self.stopped_by = self.saved = self.bad_steps = 0
        self.metrics: Metrics | None = None
        if world.rank > 0:
            transformers.logging.set_verbosity_error()
        self.resume_from = world.on_first_rank(
            lambda: checkpoint.latest(self.out / folder.CHECKPOINTS)
        )
        self.source = ModelSource(request.config)
        self.config = config = replace(
            request.config,
            revision=self.source.revision,
            sequence_length=self.source.sequence_length(),
            precision=request.config.precision
            or (fastest_mixed(world.device) if world.on_gpu else "fp32"),
        )
        self.data, self.eval_data = world.on_first_rank(self._check_data)
        stores = world.on_first_rank(self._tokenise)
        self.classes = in_class_order(stores[0].about["labels"], self.source.trained_labels())
        self.batches, *self.evaluations = (
            Batches(store, config, self.source.tokenizer, self.classes) for store in stores
        )
        self.steps = config.steps or config.epochs * self.batches.steps_per_epoch
        self.trainer = self._make_trainer()

    def run(self) -> int:
        trainer = self.trainer
        if self.resume_from:
            checkpoint.load(trainer, self.resume_from)
            if trainer.steps_done > self.steps:
                raise BadInput(
                    f"{self.out} is at step {trainer.steps_done}, beyond the {self.steps} asked "
                    "for. Ask for more, or choose another --out."
                )
            self._say(f"resuming after step {trainer.steps_done} of {self.steps}")
        self.saved = trainer.steps_done
        for kind in STOP_SIGNALS:
            signal.signal(kind, lambda number, _: setattr(self, "signal_received", number))
        with ExitStack() as stack:
            if self.world.rank == 0:
                self.metrics = stack.enter_context(closing(self._begin_reports()))
            self._train()
        self._save()
        if self.stopped_by:
            self._say(f"stopped after step {self.saved}. Run the same command again to resume.")
            return 128 + self.stopped_by
        self.world.on_first_rank(self._export)
        self._say(f"exported step {self.saved} to {self.out / folder.EXPORT}")
        return 0

    def _train(self) -> None:
        steps = range(self.trainer.steps_done, self.steps)
        self._evaluate()  # A resumed run may still owe its last step's evaluation.
        with closing(Profiler(self.request.profile, self.world, self.out, steps)) as profiler:
            for number in steps:
                if self._must_stop():
                    return
                with profiler.step(number):
                    self._step(number)
                if (number + 1) % self.config.checkpoint_every == 0 or number == steps[-1]:
                    self._save()
                self._evaluate()

    def _must_stop(self) -> bool:
        """Ranks must agree: a signal may reach only one, or reach them at different steps."""
        self.stopped_by = max(self.world.gather(self.signal_received))
        return bool(self.stopped_by)

    def _save(self) -> None:
        if self.saved < self.trainer.steps_done:
            checkpoint.save(self.trainer, self.out / folder.CHECKPOINTS)
            self.saved = self.trainer.steps_done

    def _step(self, number: int) -> None:
        batch = self.batches.for_step(number)
        step = self.trainer.step(batch)
        self._report(
            "train",
            loss=step.loss,
            gradient_norm=step.gradient_norm,
            learning_rate=step.learning_rate,
            tokens_per_s=batch["input_ids"].numel() / step.seconds,
            epoch=(number + 1) / self.batches.steps_per_epoch,
        )
        self.bad_steps = 0 if math.isfinite(step.gradient_norm) else self.bad_steps + 1
        if self.bad_steps > (MAX_OVERFLOWS_IN_A_ROW if self.config.precision == "fp16" else 0):
            raise Failed(
                f"training diverged at step {number + 1}: the loss is {step.loss:.4g} and the "
                f"gradient norm {step.gradient_norm}. Lower --learning-rate, or add --warmup."
            )

    def _evaluation_due(self) -> bool:
        done, every = self.trainer.steps_done, self.config.eval_every or self.steps
        return bool(self.evaluations and done and (done % every == 0 or done == self.steps))

    def _evaluate(self) -> None:
        for batches in self.evaluations if self._evaluation_due() else ():
            totals = torch.zeros(3, dtype=torch.float64)
            for batch in batches.in_order():
                if self._must_stop():
                    return
                totals += torch.tensor([*self.trainer.evaluate(batch), count_targets(batch)])
            loss, accuracy, _ = (totals / totals[-1]).tolist()
            self._report("eval", loss=loss, accuracy=accuracy)

    def _check_data(self) -> tuple[record.Files, record.Files]:
        data, repeated_record = describe(self.config.data), self.request.repeated_record
        if repeated_record:
            record.check_same_data(repeated_record, data, "Point --data at the original.")
            if repeated_record["image"].get("inputs") != record.image()["inputs"]:
                self._say("the recorded run had another image, so its numbers may differ")
        if self.resume_from:
            record.check_resumable(record.read(self.out), self.config, data, self.out)
        return data, describe(self.config.eval_data)

    def _tokenise(self) -> list[TokenStore]:
        root, config, tokenizer = self.out / folder.TOKENS, self.config, self.source.tokenizer
        store = prepare(root / "train", self.data, config, tokenizer)
        if not self.eval_data:
            return [store]
        labels = store.about["labels"]
        return [store, prepare(root / "eval", self.eval_data, config, tokenizer, labels)]

    def _make_trainer(self) -> Trainer:
        config = self.config
        optimization = Optimization(
            config.learning_rate,
            config.weight_decay,
            config.clip,
            config.accumulation,
            config.schedule,
            config.warmup,
            self.steps,
        )
        model = self.source.for_training(self.classes, self._say)
        strategy, precision = str(config.strategy), str(config.precision)
        try:
            trainer = Trainer(model, self.world, strategy, precision, optimization, config.seed)
        except NotRun as reason:
            raise BadInput(f"{reason}. Choose another --strategy or --precision.") from None
        ranks = trainer.strategy.data_ranks
        if config.batch_size < ranks * config.accumulation:
            raise BadInput(
                f"--batch-size {config.batch_size} counts the rows of a whole step: too few for "
                f"{ranks} ranks with --accumulation {config.accumulation}. Raise it."
            )
        return trainer

    def _export(self) -> None:
        if newest := checkpoint.latest(self.out / folder.CHECKPOINTS):
            self.source.export(self.classes, newest, self.out / folder.EXPORT)

    def _begin_reports(self) -> Metrics:
        done = self.trainer.steps_done
        record.write(self.out, self.config, self.data, self.eval_data, machine.ask_torch(), done)
        return Metrics(self.out, done, self.steps, evaluates_first=self._evaluation_due())

    def _report(self, kind: str, **values: float) -> None:
        if self.metrics:
            self.metrics.write(kind, self.trainer.steps_done, **values)

    def _say(self, text: str) -> None:
        if self.world.rank == 0:
            print(text, file=sys.stderr, flush=True)
