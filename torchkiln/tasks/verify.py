"""The `verify` task."""

from collections import Counter
from pathlib import Path

from torchkiln import terminal
from torchkiln.certify.waivers import today
from torchkiln.errors import BadInput
from torchkiln.files import staged
from torchkiln.formats.certificate import MEDIA_TYPE, SIGNATURE_TYPE
from torchkiln.formats.results import Packages, Waiver
from torchkiln.gpu.stack import versions_of
from torchkiln.registry import Blob
from torchkiln.releases.found import Verified
from torchkiln.run.repositories import verify_reference
from torchkiln.run.run import Run
from torchkiln.tasks.chain import kiln_task
from torchkiln.tasks.flag_help import JSON, KEY, LEVEL, PLATFORM


@kiln_task(
    ref="A tag or digest. IMAGE:TAG is in the workspace's registry, ./DIR/IMAGE:TAG in a folder.",
    level=LEVEL,
    key=f"{KEY} By default, the setting public_key.",
    save="Write the certificate, its signature, the package list and the SBOM to this folder.",
    json=JSON,
    platform=PLATFORM,
)
def verify(
    run: Run,
    ref: str,
    level: str = "cpu",
    key: str | None = None,
    save: str | None = None,
    json: bool = False,
    platform: str = "",
) -> None:
    if save is not None and (not save or Path(save).is_file()):
        raise BadInput(f"{save!r} is not a folder.", "Name one, new or not.", where="--save")
    verified = verify_reference(run.services, ref, level, key, platform)
    saved = _save_evidence(verified, Path(save)) if save else []
    if json:
        terminal.show_json(_as_json(verified) | {"saved": list(map(str, saved))})
        if not verified.authenticated:
            terminal.warn(_authenticity(verified))
        return
    _show_checks(verified)
    _show_verdict(verified)
    if saved:
        terminal.show(f"Saved {', '.join(path.name for path in saved)} in {save}.")


def _as_json(verified: Verified) -> dict[str, object]:
    certificate = verified.certificate
    return {
        "reference": str(verified.reference),
        "authenticated": verified.authenticated,
        **certificate.model_dump(mode="json"),
        "sbom": verified.sbom and verified.sbom.digest,
        "waivers": [
            waiver.model_dump(mode="json", exclude_none=True) | {"ended": _has_ended(waiver)}
            for waiver in certificate.waivers
        ],
        "held": verified.held and verified.held.reason,
        "certificates": [
            {
                "tag": each.tag,
                "level": each.certificate.level,
                "hardware": each.certificate.hardware.model_dump(mode="json"),
                "signed": each.is_signed,
            }
            for each in verified.evidence
        ],
        "ignored": verified.ignored,
        "platforms": verified.platforms,
    }


def _show_checks(verified: Verified) -> None:
    checks = [check for results in verified.certificate.results for check in results.checks]
    counts = Counter(check.status.replace("-", " ") for check in checks)
    rows = [
        [
            check.label,
            check.ranks or "",
            check.status.replace("-", " "),
            check.message.partition("\n")[0],
        ]
        for check in sorted(checks, key=lambda check: check.status != "passed")
    ]
    title = f"{verified.reference}: {', '.join(f'{n} {status}' for status, n in counts.items())}"
    terminal.show_table(title, ["Check", "Ranks", "Result", "Detail"], rows)


def _show_verdict(verified: Verified) -> None:
    best, show = verified.certificate, terminal.show
    if best.versions:
        show(", ".join(f"{name} {version}" for name, version in versions_of(best).items()))
    show(f"Certified at `{best.level}` on {best.hardware}, as {best.image}:{best.variant}.")
    for claim in dict.fromkeys((c.level, str(c.hardware)) for c in verified.certificates):
        if claim != (best.level, str(best.hardware)):
            show("Also at `{}` on {}.".format(*claim))
    for waiver in best.waivers:
        passed = ", which has passed" if _has_ended(waiver) else ""
        show(f"Waiver of {waiver.scope} until {waiver.until}{passed}: {waiver.reason}")
    if verified.sbom:
        show(f"It has an SPDX SBOM, {verified.sbom.digest[:19]}.")
    if verified.held:
        show(f"It was {verified.held}")
    for platform, digest in verified.platforms.items():
        if platform != best.platform:
            show(f"The index also has {digest[:19]} for {platform}, which passes too.")
    for problem in verified.ignored:
        show(f"Ignored {problem}")
    show(f"The certificate matches the image. {_authenticity(verified)}")


def _authenticity(verified: Verified) -> str:
    if verified.authenticated:
        return "Its signature is from the given key: it is authenticated."
    if any(each.is_signed for each in verified.evidence):
        return "No key was given, so nothing was authenticated. Pass --key to check its signature."
    return "It is not signed: nothing was authenticated."


def _has_ended(waiver: Waiver) -> bool:
    return waiver.until < today()


def _save_evidence(verified: Verified, folder: Path) -> list[Path]:
    best, packages = verified.evidence[0].files, verified.packages
    files = {
        "certificate.json": best[MEDIA_TYPE],
        "certificate.sigstore.json": best.get(SIGNATURE_TYPE),
        "packages.json": packages and Blob.of(packages.dump().encode()),
        "packages.txt": packages and Blob.of(_pins(packages).encode()),
        "sbom.spdx.json": verified.sbom,
    }
    for name in files:  # another image's files must not be taken for this one's
        (folder / name).unlink(missing_ok=True)
    for name, blob in files.items():
        if blob:
            with staged(folder / name) as temporary, temporary.open("wb") as file:
                file.writelines(blob.chunks())
    return [folder / name for name, blob in files.items() if blob]


def _pins(packages: Packages) -> str:
    return "".join(f"{name}=={version}\n" for name, version in packages.python.items())
