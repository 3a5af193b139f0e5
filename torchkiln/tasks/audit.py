"""The `audit` task: scans published releases, by the package lists in their certificates."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Literal

from torchkiln import terminal
from torchkiln.certify.records import ImageResults
from torchkiln.certify.vulnerability_findings import (
    Assessment,
    Finding,
    ScanTarget,
    advisories,
    assess,
    by_component,
    cure,
    database_of,
    in_short,
)
from torchkiln.errors import BadInput, Failed, Unavailable
from torchkiln.parsing.location import Location
from torchkiln.parsing.validation import validate
from torchkiln.releases.found import Verified
from torchkiln.releases.listing import Entry
from torchkiln.run.repositories import published_releases, required_among
from torchkiln.run.run import Run
from torchkiln.run.services import Services
from torchkiln.spec.vulnerabilities import VulnerabilityPolicy
from torchkiln.tasks.chain import kiln_task
from torchkiln.tasks.flag_help import FIND_IMAGE, FIND_KEY, JSON
from torchkiln.tasks.show_releases import as_data, name_of
from torchkiln.vulnerabilities.components import Component
from torchkiln.vulnerabilities.database import Database, is_too_old
from torchkiln.vulnerabilities.scan import scan
from torchkiln.vulnerabilities.scanner import require_scanner

_ENTRY_KEYS = ("reference", "repository", "variant", "tag", "digest", "aliases", "state")
Verdict = Literal["affected", "unscanned", "incomplete", "clean"]


@dataclass(frozen=True)
class AuditedRelease:
    entry: Entry
    is_current: bool
    """Whether an alias names it, or it is the newest good release of a variant with no alias."""
    assessment: Assessment | None
    """The findings, or None if it has no trusted package list."""
    blind_spots: list[str]

    @property
    def findings(self) -> list[Finding]:
        return self.assessment.findings if self.assessment else []

    @property
    def verdict(self) -> Verdict:
        if not self.assessment:
            return "unscanned"
        if self.assessment.having("new", "inherited"):
            return "affected"
        return "incomplete" if self.blind_spots else "clean"


@dataclass(frozen=True)
class Audit:
    releases: list[AuditedRelease]
    database: Database
    updated: dict[str, str]
    """The date of the database, by ecosystem."""

    @property
    def current(self) -> list[AuditedRelease]:
        return [each for each in self.releases if each.is_current]

    def replacement(self, release: AuditedRelease) -> AuditedRelease | None:
        """The current release of its variant, if that has none of its findings."""
        faults = {name for each in release.findings for name in each.vulnerability.ids}
        if release.verdict == "affected":
            for other in self.current:
                theirs = {name for each in other.findings for name in each.vulnerability.ids}
                is_sound = other.entry.state == "certified" and other.assessment
                sees_as_much = {*other.blind_spots} <= {*release.blind_spots}
                is_alike = _line_of(other.entry) == _line_of(release.entry)
                if is_sound and sees_as_much and is_alike and not faults & theirs:
                    return other
        return None


@kiln_task(
    image=FIND_IMAGE,
    database="The folder with OSV's archives. By default that of the setting `vulnerabilities`.",
    severity="The least that counts: negligible, low, medium, high or critical.",
    only_fixed="Count only the advisories that a newer version fixes.",
    allow_inherited="Exit with 0 if all that affects a release is its base's, as `test` does.",
    key=FIND_KEY,
    json=JSON,
)
def audit(
    run: Run,
    image: Sequence[str] = (),
    database: str | None = None,
    severity: str | None = None,
    only_fixed: bool = False,
    allow_inherited: bool = False,
    key: str | None = None,
    json: bool = False,
) -> None:
    policy = _policy_of(run.services, database=database, severity=severity, only_fixed=only_fixed)
    with terminal.progress("Auditing the releases"):
        releases = published_releases(run, key, with_lost_aliases=True)
        found = database_of(policy, run.services.settings.home)
        result = _scan_releases(run.services, releases, found, policy)
    if json:
        terminal.show_json([_as_data(result, each) for each in result.releases])
    else:
        _show(result)
    if not result.releases:
        fix = "TORCHKILN_REGISTRY or --image says where to look."
        raise Failed("There are no releases to audit.", fix)
    dates = ", ".join(f"{name} up to {day}" for name, day in sorted(result.updated.items()))
    terminal.say(f"Counting severity {policy}, and what is unrated. Advisories: {dates or 'none'}.")
    _conclude(result, policy, allow_inherited)


def _policy_of(services: Services, **flags: object) -> VulnerabilityPolicy:
    """The setting, with the flags that were given in place of its keys."""
    setting = services.settings.vulnerabilities
    values = (setting.model_dump() if setting else {}) | {k: v for k, v in flags.items() if v}
    if "database" not in values:
        fix = "Pass --database, or set `vulnerabilities: {database: FOLDER}` in torchkiln.yaml."
        raise BadInput("An audit needs a vulnerability database.", fix)
    try:
        policy = validate(VulnerabilityPolicy, values, Location(services.root, services.root))
    except BadInput as error:
        raise BadInput(error.cause, error.fix) from None
    return policy.relative_to(Path.cwd())


def _conclude(result: Audit, policy: VulnerabilityPolicy, allow_inherited: bool) -> None:
    """Fail if a current release is not clean. Old ones gather advisories for ever."""
    counted = {"new"} if allow_inherited else {"new", "inherited"}
    current = result.current
    affected = [each for each in current if counted & {f.status for f in each.findings}]
    unscanned = [each for each in current if each.verdict == "unscanned"]
    incomplete = [each for each in current if each.blind_spots and each.assessment]
    revoked = [each for each in current if each.entry.state == "revoked"]
    kinds = {
        "Affected": affected,
        "Revoked": revoked,
        "Only partly scanned": incomplete,
        "Not scanned": unscanned,
    }
    problems = "\n".join(
        f"{what}: {', '.join(map(_as_pulled, releases))}."
        for what, releases in kinds.items()
        if releases
    )
    try:
        if lacking := {e for each in current if each.assessment for e in each.assessment.uncovered}:
            raise result.database.lacks(lacking)
        result.database.require_fresh(result.updated, policy.max_age_days)
    except Unavailable:
        if problems:
            terminal.warn(problems)
        raise
    if problems:
        fix = "Upgrade, publish again, and `torchkiln revoke` what must not be used."
        raise Failed(problems, fix)
    what = "beyond what it inherits" if allow_inherited else "that counts"
    terminal.say(f"Of {len(current)} current releases, none was found to have an advisory {what}.")


def _show(result: Audit) -> None:
    for release in (each for each in result.current if each.findings):
        header = ["Package", "Advisories", "Cure"]
        rows = map(_package_row, by_component(release.findings))
        terminal.show_table(_as_pulled(release), header, rows)
    for repository, releases in groupby(result.releases, lambda each: each.entry.repository):
        header = ["Release", "Alias", "State", "Verdict", "Detail"]
        terminal.show_table(repository, header, (_release_row(result, each) for each in releases))


def _package_row(findings: Sequence[Finding]) -> list[str]:
    left = [each for each in findings if each.status != "waived"]
    return [str(findings[0].component), advisories(findings, "\n"), cure(left) if left else ""]


def _release_row(result: Audit, release: AuditedRelease) -> list[str]:
    entry, better = release.entry, result.replacement(release)
    detail = [
        in_short([each for each in release.findings if each.status != "waived"]),
        f"use {better.entry.tag}" if better else "",
        *release.blind_spots,
    ]
    cells = entry.tag, " ".join(entry.aliases), entry.state, release.verdict
    return [*cells, "\n".join(filter(None, detail))]


def _as_data(result: Audit, release: AuditedRelease) -> dict[str, object]:
    entry, better = as_data(release.entry), result.replacement(release)
    return {
        **{key: entry[key] for key in _ENTRY_KEYS},
        "current": release.is_current,
        "verdict": release.verdict,
        "findings": [each.as_data() for each in release.findings],
        "ignored": release.assessment.ignored if release.assessment else 0,
        "blind_spots": release.blind_spots,
        "replaced_by": better and better.entry.tag,
    }


def _as_pulled(release: AuditedRelease) -> str:
    entry = release.entry
    aliases = " and ".join(f"{entry.repository}:{alias}" for alias in entry.aliases)
    return f"{aliases} ({entry.tag})" if aliases else name_of(entry)


def _scan_releases(
    services: Services,
    releases: Iterable[tuple[Entry, Verified | None]],
    database: Database,
    policy: VulnerabilityPolicy,
) -> Audit:
    """Audit releases, given newest first. They share most packages, so one scan serves all."""
    require_scanner()
    database.require()
    shared: dict[Component, Component] = {}
    targets = [(entry, _target(verified, shared)) for entry, verified in releases]
    found = scan(database, (each.package for each in shared))
    current = set(_current([entry for entry, _ in targets]))
    stale = {each for each, day in found.updated.items() if is_too_old(day, policy.max_age_days)}
    audited = []
    for entry, target in targets:
        assessment = assess(target, found, policy) if target else None
        gaps = [*target.blind_spots] if target else [entry.reason or "it has no package list"]
        uncovered = sorted(assessment.uncovered) if assessment else []
        gaps += [f"the database has no advisory for {each}" for each in uncovered]
        ecosystems = {each.package.ecosystem for each in target.image} if target else set()
        gaps += [f"the advisories for {each} are too old" for each in sorted(ecosystems & stale)]
        unread = required_among(services, entry.unread)
        gaps += [f"the revocations of {each} could not be read" for each in unread]
        is_current = (entry.repository, entry.tag) in current
        audited.append(AuditedRelease(entry, is_current, assessment, gaps))
    return Audit(audited, database, found.updated)


def _target(verified: Verified | None, shared: dict[Component, Component]) -> ScanTarget | None:
    """A release's packages. Equal ones become one object, so hundreds of releases fit in memory."""
    if not (verified and (packages := verified.packages)):
        return None
    image_results = ImageResults.latest([r for each in verified.certificates for r in each.results])
    target = ScanTarget.of(packages, image_results.results.waivers if image_results else [])
    image, base = ([shared.setdefault(c, c) for c in each] for each in (target.image, target.base))
    return replace(target, image=image, base=base)


def _current(entries: Sequence[Entry]) -> Iterator[tuple[str, str]]:
    named = [each for each in entries if each.aliases]
    # A stray tag on an aliased image is invalid, and says nothing about what the alias serves.
    valid = {(each.repository, each.digest) for each in named if each.state != "invalid"}
    served = set(map(_line_of, named))
    for each in entries:
        line = _line_of(each)
        is_stray = each.state == "invalid" and (each.repository, each.digest) in valid
        if (each.aliases and not is_stray) or (line not in served and each.state == "certified"):
            served.add(line)
            yield each.repository, each.tag


def _line_of(entry: Entry) -> tuple[str, str]:
    return entry.repository, entry.variant
