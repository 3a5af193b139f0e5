"""The `bump` task: finds newer bases in their registry, and brings them into the specs."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from torchkiln import terminal
from torchkiln.errors import BadInput
from torchkiln.files import exclusive, write_atomically
from torchkiln.paths import Output, build_folder
from torchkiln.reference import Reference
from torchkiln.run.run import Run
from torchkiln.spec.editing import SpecEditor
from torchkiln.spec.variant import Variant
from torchkiln.spec.workspace import Workspace
from torchkiln.tasks.chain import kiln_task
from torchkiln.tasks.flag_help import JSON


@dataclass(frozen=True)
class BaseVersion:
    """A base's tag. 25.06-py3 and 25.10-py3 are of one series, and 25.10-py3-igpu of another."""

    prefix: str
    version: str
    suffix: str

    @classmethod
    def parse(cls, tag: str) -> "BaseVersion | None":
        match = re.fullmatch(r"(\D*)(\d+(?:\.\d+)*)(.*)", tag)
        return cls(*match.groups()) if match else None

    @property
    def numbers(self) -> tuple[int, ...]:
        return tuple(map(int, self.version.split(".")))

    @property
    def series(self) -> tuple[str, int, str]:
        return self.prefix, len(self.numbers), self.suffix

    def successors(self, tags: Iterable[str]) -> list["BaseVersion"]:
        """The later versions of this series among these tags, oldest first."""
        releases = filter(None, map(BaseVersion.parse, tags))
        newer = [r for r in releases if r.series == self.series and r.numbers > self.numbers]
        return sorted(newer, key=lambda release: release.numbers)

    def __str__(self) -> str:
        return f"{self.prefix}{self.version}{self.suffix}"


@dataclass(frozen=True)
class Bump:
    variant: Variant
    present: BaseVersion
    newer: list[BaseVersion]
    chosen: BaseVersion | None

    @property
    def new_variant(self) -> str | None:
        """The name of the variant to add, if the present one is named after its base."""
        if self.chosen and _is_named_after(self.variant, self.present):
            return self.variant.name.replace(self.present.version, self.chosen.version)
        return None


@kiln_task(
    selects=True,
    to="Take this tag or version instead of the newest.",
    edit="With --no-edit, only list the newer tags.",
    json=JSON,
)
def bump(run: Run, to: str = "", edit: bool = True, json: bool = False) -> None:

    bumps = _find_bumps(run, to or None)
    if edit:
        _apply_bumps(run, bumps)
    rows: list[dict[str, Any]] = [
        {
            "variant": str(each.variant),
            "base": each.variant.base,
            "newer": list(map(str, each.newer)),
            "change": _change(each) if edit else None,
        }
        for each in bumps
    ]
    if json:
        terminal.show_json(rows)
    else:
        cells = [
            [row["variant"], row["base"], " ".join(row["newer"]) or "none", row["change"] or ""]
            for row in rows
        ]
        terminal.show_table("Bases", ["Variant", "Base", "Newer tags", "Change"], cells)


def _change(bump: Bump) -> str | None:
    if bump.new_variant:
        return f"added {bump.variant.image}:{bump.new_variant}"
    return f"moved to {bump.chosen}" if bump.chosen else None


def _find_bumps(run: Run, to: str | None) -> list[Bump]:
    @cache
    def tags_of(repository: str) -> list[str]:
        return run.services.repository(Reference.parse(repository)).tags()

    bumps = []
    for variant in dict.fromkeys(each.lineage[0] for each in run.named_or_all()):
        if (present := _release(variant)) and not _has_newer_sibling(
            run.workspace, variant, present
        ):
            base = Reference.parse(variant.base).through(run.services.settings.mirrors)
            newer = present.successors(tags_of(base.name))
            allowed = [each for each in newer if to in (None, each.version, str(each))]
            bumps.append(Bump(variant, present, newer, allowed[-1] if allowed else None))
    if to and not any(bump.chosen for bump in bumps):
        offered = ", ".join(dict.fromkeys(str(each) for bump in bumps for each in bump.newer))
        raise BadInput(f"No base has a newer tag {to!r}.", f"Newer are: {offered or 'none'}.")
    return bumps


def _apply_bumps(run: Run, bumps: list[Bump]) -> None:
    """Apply the bumps in order. If one fails, every spec is restored."""
    originals: dict[Path, bytes] = {}
    with exclusive(Output(build_folder(run.services.root)).file_lock, "the specs"):
        try:
            for bump in bumps:
                for editor in _edits(run.workspace, bump):
                    originals.setdefault(editor.file, editor.original)
                    write_atomically(editor.file, editor.result())
                _confirm(Workspace(run.services.root), bump)
        except BaseException:
            for file, content in originals.items():
                write_atomically(file, content)
            raise
    run.reload_specs()


def _edits(workspace: Workspace, bump: Bump) -> list[SpecEditor]:
    root, old, new = bump.variant, str(bump.present), str(bump.chosen)
    if not bump.chosen:
        return []
    if not bump.new_variant:
        editor = SpecEditor(root.where)
        editor.retag(root.name, old, new)
        return [editor]
    variants = (v for name in workspace.image_names for v in workspace.select(name))
    editors = [SpecEditor(each.where) for each in variants if each.lineage[0] is root]
    for editor in editors:
        editor.add_variant(bump.new_variant, root.name, old, new)
    return editors


def _confirm(workspace: Workspace, bump: Bump) -> None:
    variant = workspace.variants(bump.variant.image).get(bump.new_variant or bump.variant.name)
    if bump.chosen and not (variant and _release(variant) == bump.chosen):
        cause = "This base is written in a way that `bump` cannot edit, such as through an alias."
        raise BadInput(cause, f"Change it to {bump.chosen} by hand.", where=bump.variant.base_where)


def _release(variant: Variant) -> BaseVersion | None:
    if variant.spec.dockerfile or variant.builtin_base:
        return None
    reference = Reference.parse(variant.base)
    return None if reference.digest else BaseVersion.parse(reference.tag or "")


def _is_named_after(variant: Variant, release: BaseVersion) -> bool:
    return release.version in variant.name and variant.base != variant.spec.base


def _has_newer_sibling(workspace: Workspace, variant: Variant, release: BaseVersion) -> bool:
    def line(each: Variant, its: BaseVersion) -> tuple[object, ...]:
        return Reference.parse(each.base).name, its.series, each.name.replace(its.version, "")

    return _is_named_after(variant, release) and any(
        (other := _release(sibling))
        and line(sibling, other) == line(variant, release)
        and other.numbers > release.numbers
        for sibling in workspace.select(variant.image)
    )
