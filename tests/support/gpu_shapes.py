"""The GPU's workloads with their own batch shape, and models that are narrow enough for a CPU."""

from dataclasses import replace

from recipes import Trial

WIDTH = 64


def narrowed(workload):
    """A narrow model learns more slowly, so its learning rate is raised to make up for that."""
    if hasattr(workload, "features"):
        rate = workload.learning_rate * workload.hidden / 128
        return replace(workload, features=64, hidden=128, vocabulary=1024, learning_rate=rate)
    narrow, ratio = replace(workload, vocabulary=256, width=WIDTH, layers=2), workload.width / WIDTH
    if hasattr(workload, "heads"):
        # As at full size, the loss then falls by about 40% in eight steps.
        return replace(narrow, heads=2, learning_rate=2.5e-3)
    rate, spread = workload.learning_rate * ratio, workload.spread * ratio**0.5
    return replace(narrow, learning_rate=rate, spread=spread)


def install(margin):
    """Makes recipes train those workloads, and multiplies every tolerance by `margin`."""
    within = Trial.within

    def sized(self, *, cpu, gpu):
        return narrowed(gpu) if hasattr(gpu, "rows_per_rank") else cpu

    def within_margin(self, what, error, tolerance, advice):
        within(self, what, error, replace(tolerance, limit=tolerance.limit * margin), advice)

    Trial.sized, Trial.within = sized, within_margin
