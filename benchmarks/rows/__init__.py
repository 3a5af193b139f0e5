"""Every row, in the order of a run."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.figures import Figure
from benchmarks.lab import Lab
from benchmarks.rows import (
    bisecting,
    cuda_stack,
    editing,
    finding,
    language_models,
    package,
    releasing,
    scale,
    suite,
    training,
)


class Row(NamedTuple):
    measure: Callable[[Lab, int], list[Figure]]
    repeats: int
    """The default number of repeats. The slower a baseline, the fewer."""


ROWS = {
    "unchanged": Row(releasing.unchanged, 2),
    "package": Row(package.add_one, 2),
    "apt": Row(package.add_from_apt, 2),
    "wheel": Row(package.take_a_wheel, 2),
    "cuda": Row(cuda_stack.change, 1),
    "edit": Row(editing.to_a_tag, 2),
    "checks": Row(editing.check_cuda, 1),
    "upload": Row(cuda_stack.first_push, 1),
    "recipe": Row(releasing.edit_a_recipe, 3),
    "bisect": Row(bisecting.one_culprit, 1),
    "suite": Row(suite.whole_suite, 1),
    "train": Row(training.against_trainer, 3),
    "chat": Row(language_models.chat, 2),
    "loading": Row(language_models.loading, 1),
    "prepare": Row(language_models.prepare, 2),
    "start": Row(finding.start, 5),
    "images": Row(scale.images, 3),
    "files": Row(scale.files, 2),
    "packages": Row(scale.packages, 2),
    "history": Row(scale.history, 1),
    "catalog": Row(finding.catalog, 3),
    "mirror": Row(scale.mirror, 1),
    "prune": Row(scale.prune, 1),
    "data": Row(training.more_data, 2),
}
MAX_REPEATS = len(package.SMALL_PACKAGES)
