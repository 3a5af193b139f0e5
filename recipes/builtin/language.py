"""Whole language models, trained as a team would train them."""

from dataclasses import replace
from typing import cast

from .. import Trial, recipe
from ..models import transformer
from ..suite.measure import MIB, peak_memory, reset_peak_memory
from ..suite.parity import check_learning, check_replicas, compare, reference, train, trainer_for
from ..suite.peaks import share_of_peak
from ..training.precision import fastest_mixed

FULL_VOCABULARY = replace(transformer.LARGE, vocabulary=50304, layers=12, learning_rate=1e-4)


@recipe()
def causal_lm(trial: Trial) -> str:
    """A causal language model learns; tokens per second, peak memory and MFU."""
    world, workload = trial.world, trial.sized(cpu=transformer.SMALL, gpu=FULL_VOCABULARY)
    precision = trial.sized(cpu="fp32", gpu=fastest_mixed(world.device))
    reset_peak_memory(world)
    trainer = trainer_for(workload, world, "ddp", precision)
    run = check_learning(trial, trainer, workload, transformer.WORDS, most_steps=200)
    check_replicas(trial, trainer)
    speed = workload.rows_per_rank * workload.length / run.seconds_per_step
    tflops = speed * cast(transformer.Transformer, trainer.model).flops_per_token() / 1e12
    mfu = share_of_peak(world.device_name, tflops)
    trial.record("precision", precision)
    trial.record("tokens per s", speed * world.size)
    trial.record("tflops per rank", tflops)
    trial.record("mfu", mfu)
    trial.record("peak memory mib", peak_memory(world) / MIB)
    summary = (
        f"loss {run.losses[0]:.2f} to {run.losses[-1]:.2f}, {speed * world.size:,.0f} tokens/s"
    )
    return summary if mfu is None else f"{summary}, MFU {mfu:.0%}"


@recipe(libraries=["transformers"], seconds=300)
def bert(trial: Trial) -> str:
    """BERT with 50,000 labels, under DDP and AMP, matches one fp32 process and learns."""
    from ..models.bert import BASE, SMALL, TOPICS

    world, workload = trial.world, trial.sized(cpu=SMALL, gpu=BASE)
    expected, precision = reference(workload, world), fastest_mixed(world.device)
    trial.record("precision", precision)
    trainer = trainer_for(workload, world, "ddp", precision)
    run = train(trainer, workload, world.size)
    check_replicas(trial, trainer)
    summary = compare(trial, run, expected, precision)
    run = check_learning(trial, trainer, workload, TOPICS, trial.sized(cpu=160, gpu=800))
    return f"{summary}; it falls from {expected.losses[0]:.1f} to {run.losses[-1]:.2f}"
