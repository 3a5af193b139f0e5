"""What a build consists of: a stage per ancestor, each step with its part of the lock."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from torchkiln.build.quoting import passed_texts
from torchkiln.formats.lock import LockedBase, Section
from torchkiln.lock.downloads import file_name
from torchkiln.spec.steps import CopyStep, DownloadStep, EnvStep, LockedStep, RunStep, Step
from torchkiln.spec.trees import Tree
from torchkiln.spec.variant import Variant

JOB_ENV = {"HOME": "/tmp", "USERNAME": "torchkiln", "PYTHONNOUSERSITE": "1"}


@dataclass(frozen=True, eq=False)
class PlannedStep:
    step: Step
    folder: str
    """Its files' place in the build context."""
    section: Section | None

    @cached_property
    def tree(self) -> Tree | None:
        if not isinstance(self.step, CopyStep):
            return None
        return Tree(self.step.where.find(self.step.copy_.from_), self.step.where.root)

    @property
    def file_name(self) -> str | None:
        """Of a step that brings in a single file."""
        if isinstance(self.step, DownloadStep) and not self.step.download.extract:
            return file_name(self.step.download.url)
        if isinstance(self.step, CopyStep) and self.tree and self.tree.top.is_file():
            return Path(self.step.copy_.from_).name
        return None

    @property
    def mode(self) -> str | None:
        if isinstance(self.step, DownloadStep):
            return self.step.download.mode or (None if self.step.download.extract else "644")
        return self.step.copy_.mode if isinstance(self.step, CopyStep) else None

    @property
    def source(self) -> str:
        """What COPY reads. An odd name is matched by *, since Docker would interpret it."""
        name = self.file_name or ""
        return f"{self.folder}/{name if re.fullmatch(r'[A-Za-z0-9_.+-]*', name) else '*'}"


@dataclass(frozen=True)
class Stage:
    variant: Variant
    steps: list[PlannedStep]

    @property
    def name(self) -> str:
        return f"steps-of-{self.variant.image}"

    @property
    def passed_texts(self) -> dict[str, str]:
        texts = list(self.variant.args.values())
        for planned in self.steps:
            for setting in planned.step.env.values() if isinstance(planned.step, EnvStep) else ():
                texts += [setting] if isinstance(setting, str) else setting.prepend + setting.append
        return passed_texts(texts)

    def step_at(self, from_end: int) -> Step | None:
        """BuildKit numbers the instructions that make layers. Every step but `env` has one."""
        layers = [each.step for each in self.steps if not isinstance(each.step, EnvStep)]
        return layers[-1 - from_end] if from_end < len(layers) else None


@dataclass(frozen=True)
class Plan:
    variant: Variant
    base: LockedBase | None
    stages: list[Stage]

    @classmethod
    def of(cls, variant: Variant, base: LockedBase | None, sections: Sequence[Section]) -> "Plan":
        """`sections` are those of the whole lineage, in order, as far as they are locked."""
        remaining = iter(sections)

        def planned(owner: Variant) -> Iterator[PlannedStep]:
            for number, step in enumerate(owner.steps, start=1):
                section = next(remaining, None) if isinstance(step, LockedStep) else None
                yield PlannedStep(step, f"images/{owner.image}/{number}-{step.kind}", section)

        return cls(variant, base, [Stage(each, list(planned(each))) for each in variant.lineage])

    @property
    def steps(self) -> list[PlannedStep]:
        return [planned for stage in self.stages for planned in stage.steps]

    @property
    def sections(self) -> list[Section]:
        return [planned.section for planned in self.steps if planned.section]

    @property
    def secrets(self) -> dict[str, Step]:
        runs = [each.step for each in self.steps if isinstance(each.step, RunStep)]
        return {name: step for step in runs for name in step.secrets}

    def before(self, step: Step) -> "Plan":
        """The image as it stands when `step` begins."""
        stages: list[Stage] = []
        for stage in self.stages:
            steps = [planned.step for planned in stage.steps]
            if cut := [index for index, each in enumerate(steps) if each is step]:
                return replace(self, stages=[*stages, replace(stage, steps=stage.steps[: cut[0]])])
            stages.append(stage)
        return self

    def variables_only(self, step: Step) -> "Plan":
        """The bare base, with the variables that it has when `step` begins."""
        stages = [
            replace(stage, steps=[each for each in stage.steps if isinstance(each.step, EnvStep)])
            for stage in self.before(step).stages
        ]
        return replace(self, stages=stages)

    def declared_env(self, base_env: dict[str, str]) -> dict[str, str]:
        """The variables that `env` steps set, with their final values."""
        env: dict[str, str] = {}
        for planned in self.steps:
            for name, setting in (
                planned.step.env.items() if isinstance(planned.step, EnvStep) else ()
            ):
                present = env.get(name, base_env.get(name, ""))
                env[name] = setting if isinstance(setting, str) else setting.applied_to(present)
        return env

    @property
    def job_env(self) -> dict[str, str]:
        declared = self.declared_env({})
        return {name: value for name, value in JOB_ENV.items() if name not in declared}
