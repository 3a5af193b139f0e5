"""Combinations of strategy, precision and accumulation that the built-in recipes do not check."""

from dataclasses import replace

from kiln_recipes import recipe
from kiln_recipes.models.transformer import SMALL
from kiln_recipes.suite.parity import compare, reference, train, trainer_for
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook


@recipe()
def axes_are_independent(trial):
    for strategy, workload in {"pipeline": SMALL, "expert": replace(SMALL, experts=4)}.items():
        expected = reference(workload, trial.world)
        for precision in ("bf16", "fp16"):
            trainer = trainer_for(workload, trial.world, strategy, precision)
            run = train(trainer, workload, trial.world.size)
            compare(trial, run, expected, precision, label=f"{strategy} {precision}")


@recipe()
def ddp_accumulating(trial):
    def count(calls, bucket):
        calls.append(bucket.index())
        return allreduce_hook(None, bucket)

    for accumulation in (1, 4):
        trainer, calls = trainer_for(SMALL, trial.world, "ddp", accumulation=accumulation), []
        trainer.strategy.module.register_comm_hook(calls, count)
        train(trainer, SMALL, trial.world.size, steps=1)
        trial.record(f"all reduces with {accumulation}", len(calls))
