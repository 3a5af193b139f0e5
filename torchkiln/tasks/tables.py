"""What the tasks print for people."""

from collections.abc import Iterable, Mapping

from torchkiln import terminal
from torchkiln.certify.verdict import Verdict, best_hardware
from torchkiln.engine import Engine
from torchkiln.formats.levels import reaches
from torchkiln.formats.lock import Lock, Section
from torchkiln.formats.results import Check, Results
from torchkiln.launch.docker import command_line
from torchkiln.pipeline.publishing import Published
from torchkiln.pipeline.status import Status
from torchkiln.spec.variant import Variant


def show_statuses(statuses: Iterable[Status]) -> None:
    header = ["Image", "Base", "Needs", "Lock", "Build", "Test", "Level", "Release"]
    rows = [
        [
            f"{s.image}:{s.variant}",
            s.base,
            s.certify,
            s.lock,
            s.build,
            s.test,
            s.level or "",
            s.release or "",
        ]
        for s in sorted(statuses, key=lambda status: status.image)
    ]
    terminal.show_table("Variants", header, rows)


def show_locks(locks: Mapping[Variant, list[Lock]]) -> None:
    rows = [
        [
            variant,
            f"{lock.base.reference} ({lock.base.digest[:19]})",
            sum(len(s.added) for s in lock.sections),
        ]
        for variant, (*_, lock) in locks.items()
    ]
    if rows:
        terminal.show_table("Locks", ["Image", "Base", "Packages added"], rows)
    for variant, (*_, lock) in locks.items():
        if choices := [row for section in lock.sections for row in _choices(section)]:
            header = ["Package", "Version", "Before", "Newest", "Held back"]
            terminal.show_table(f"Chosen for {variant}", header, choices)


def _choices(section: Section) -> list[list[str]]:
    """The packages that the step names, and the installed ones that it moves."""
    before = {package.name: package.replaces for package in section.added if package.replaces}
    held = {each.name: [each.newest, each.reason] for each in section.held_back or ()}
    return [
        [name, section.versions[name], before.get(name, ""), *held.get(name, ["", ""])]
        for name in dict.fromkeys([*section.named, *before])
    ]


def show_image_checks(name: str, all_results: list[Results], verdict: Verdict) -> None:
    _show_checks(name, all_results)


def show_results(name: str, all_results: list[Results], verdict: Verdict) -> None:
    _show_checks(name, all_results)
    if verdict.level:
        terminal.show(f"{name} earned `{verdict.level}` on {best_hardware(all_results)}.")
        wanted = next((each.origin.certify for each in all_results if each.origin), None)
        if wanted and not reaches(verdict.level, wanted):
            terminal.warn(f"That is below its `certify: {wanted}`, so it cannot be pushed.")
    elif not verdict.failures:
        terminal.show(f"{name} earned no level: not every required check has run.")


def show_releases(published: Mapping[str, Published], engine: Engine | None) -> None:
    rows = [
        [
            each.release.reference,
            each.release.alias or "",
            each.release.level,
            "new" if each.release.written else "unchanged",
        ]
        for each in published.values()
    ]
    terminal.show_table("Published", ["Release", "Alias", "Level", "State"], rows)
    *_, last = published.values()
    kept = last.config.vendor_entrypoint
    line = command_line(
        engine,
        str(last.release.reference),
        ["recipes", "run", "fsdp"],
        gpus=last.release.level != "cpu",
        entrypoint=None if kept == last.config.entrypoint else "".join(kept),
    )
    terminal.show(f"To train in it:\n\n    {line}\n")


def _show_checks(title: str, all_results: Iterable[Results]) -> None:
    rows = [
        [
            check.name,
            _ran_on(check),
            check.status.replace("-", " "),
            f"{check.seconds:.1f}",
            check.message.partition("\n")[0],
        ]
        for results in all_results
        for check in sorted(results.checks, key=lambda check: check.status == "not-run")
    ]
    terminal.show_table(title, ["Check", "On", "Result", "Seconds", "Detail"], rows)


def _ran_on(check: Check) -> str:
    if not check.ranks:
        return check.device or "image"
    nodes = f"{check.nodes} nodes" if check.nodes > 1 else None
    return ", ".join(filter(None, [f"{check.ranks} x {check.device}", check.backend, nodes]))
