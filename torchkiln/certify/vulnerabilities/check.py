"""The check `no-known-vulnerabilities`, and what `test` and `push` ask of its results."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from packaging.utils import canonicalize_name

from torchkiln.certify.faults import culprits
from torchkiln.certify.records import ImageChecks
from torchkiln.certify.vulnerabilities.findings import (
    Assessment,
    Finding,
    ScanTarget,
    assess,
    database_of,
)
from torchkiln.certify.vulnerabilities.scan import scan
from torchkiln.certify.vulnerabilities.wording import in_full, in_short, tally
from torchkiln.certify.waivers import excuse, today
from torchkiln.errors import BadInput, Refused, Unavailable
from torchkiln.files import write_atomically
from torchkiln.formats.checks import VULNERABILITY_GATE
from torchkiln.formats.results import Check, Packages, Results, Status, Waiver
from torchkiln.spec.settings import Settings
from torchkiln.spec.vulnerabilities import VulnerabilityPolicy

_FINDINGS_FILE = "vulnerabilities.json"


def check_vulnerabilities(
    settings: Settings, packages: Packages, waivers: Sequence[Waiver], logs: Path
) -> Check:
    """Without a whole database it raises an error, which no waiver can excuse."""
    if not (policy := settings.vulnerabilities):
        fix = "Set `vulnerabilities: {database: FOLDER}` in torchkiln.yaml."
        raise BadInput(f"{VULNERABILITY_GATE} is switched off.", fix)
    conditions, target = _conditions(policy, settings.home), ScanTarget.of(packages, waivers)
    assessment, updated = _assess(policy, settings.home, target)
    listed = [each.as_data() for each in assessment.findings]
    write_atomically(logs / _FINDINGS_FILE, json.dumps(listed, indent=2) + "\n")

    new, waived = assessment.having("new"), assessment.having("waived")
    inherited, ignored = assessment.having("inherited"), assessment.ignored
    status: Status = (
        "failed" if new else "waived" if waived else "inherited" if inherited else "passed"
    )
    lines = [
        f"Advisories that count: {tally(new)}.\n{in_full(new)}" if new else "",
        "If its base has these, name that with --base."
        if new and not packages.base_details
        else "",
        _idle_waivers(waivers, waived) if new else "",
        excuse(VULNERABILITY_GATE, [each.fault for each in waived], waivers)[1],
        f"As in the base: {in_short(inherited)}." if inherited else "",
        f"Scanned {len(target.image)} packages against advisories up to {updated}.",
        f"The setting counts {policy}, and so leaves out {ignored}." if ignored else "",
        *(f"Incomplete: {reason}." for reason in target.blind_spots),
        f"{_FINDINGS_FILE} lists all findings." if listed else "",
    ]
    counts = {"new": len(new), "waived": len(waived), "inherited": len(inherited)}
    return Check(
        name=VULNERABILITY_GATE,
        status=status,
        message="\n".join(filter(None, lines)),
        culprits=culprits(each.fault for each in new) or None,
        figures={**conditions, "updated": updated, **counts, "ignored": ignored},
    )


def needs_new_scan(settings: Settings, results: Results) -> bool:
    """Whether the setting or the database has changed since these results."""
    if not (policy := settings.vulnerabilities) or results.suite != "image":
        return False
    check = _scan_in(results)
    return not (check and _conditions(policy, settings.home).items() <= check.figures.items())


def require_scan(settings: Settings, name: str, all_results: Sequence[Results]) -> None:
    """The check must have run, and its package list must pass today's database and setting.

    Scanning again, rather than demanding the test's database, lets each runner download its own.
    """
    if not (policy := settings.vulnerabilities):
        return
    checks = ImageChecks.latest(all_results)
    if not (checks and _scan_in(checks.results) and (packages := checks.results.packages)):
        cause = f"{name} was tested without {VULNERABILITY_GATE}, which the settings ask for."
        fix = f"Run `invoke test --image {name}`, or `invoke stage`, with these settings."
        raise Refused("not-scanned", cause, fix)
    assessment, _ = _assess(policy, settings.home, ScanTarget.of(packages, checks.results.waivers))
    if new := assessment.having("new"):
        cause = f"{name} fails {VULNERABILITY_GATE} with today's database and setting."
        fix = "Upgrade the packages or waive the advisories, and test it again."
        raise Refused("vulnerable", cause, fix, detail=in_full(new))


def passes_scan(settings: Settings, all_results: Sequence[Results]) -> bool:
    with suppress(Refused, Unavailable):
        require_scan(settings, "It", all_results)
        return True
    return False


def _assess(policy: VulnerabilityPolicy, home: Path, target: ScanTarget) -> tuple[Assessment, str]:
    """With the date of the oldest archive that was used."""
    database = database_of(policy, home)
    found = scan(database, target.packages)
    assessment = assess(target, found, policy)
    if assessment.uncovered:
        raise database.lacks(assessment.uncovered)
    return assessment, min(found.updated.values(), default="") or "an unknown date"


def _idle_waivers(waivers: Sequence[Waiver], waived: Sequence[Finding]) -> str:
    """Other checks' waivers name packages, so that is an easy mistake to make here."""
    used = {canonicalize_name(name) for each in waived for name in each.vulnerability.names}
    own = (each for each in waivers if each.check == VULNERABILITY_GATE and each.until >= today())
    idle = [name for each in own for name in each.only or () if canonicalize_name(name) not in used]
    said = f"A waiver names {', '.join(idle)}, but no advisory that was found has that id."
    return said if idle else ""


def _conditions(policy: VulnerabilityPolicy, home: Path) -> dict[str, str | bool]:
    database = database_of(policy, home).fingerprint()
    return {"severity": policy.severity, "only_fixed": policy.only_fixed, "database": database}


def _scan_in(results: Results) -> Check | None:
    ran = (each for each in results.checks if each.status != "not-run")
    return next((each for each in ran if each.name == VULNERABILITY_GATE), None)
