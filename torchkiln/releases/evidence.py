"""Reads and writes a certificate's artifact: the statement, its signature and the SBOM."""

from collections.abc import Iterable

from pydantic import ValidationError

from torchkiln.certify.verdict import judge
from torchkiln.errors import Failed
from torchkiln.formats.certificate import (
    ARTIFACT_TYPE,
    MEDIA_TYPE,
    SBOM_TYPE,
    SIGNATURE_TYPE,
    Certificate,
    Statement,
)
from torchkiln.formats.document import first_problem
from torchkiln.formats.levels import LEVELS, reaches
from torchkiln.registry import Blob, Denied, RemoteImage, Store
from torchkiln.releases import tags
from torchkiln.signing.attestations import Evidence
from torchkiln.signing.cosign import PublicKey, SigningKey


def gather(
    store: Store, image: RemoteImage, among: Iterable[str], key: PublicKey | None
) -> tuple[list[Evidence], list[str]]:
    """The valid ones of these certificates, the best first; and what is wrong with the others."""
    valid, problems = [], []
    for tag in among:
        try:
            valid.append(_read(store, tag, image, key))
        except Denied:
            raise
        except Failed as problem:
            problems.append(f"{tag}: {problem.cause}")
    return sorted(valid, key=_sort_key, reverse=True), problems


def fetch_certificates(store: Store, among: Iterable[str]) -> None:
    """Ask the registry what `gather` will ask."""
    for tag in among:
        for media_type, file in store.artifact(tag).items():
            if media_type in (MEDIA_TYPE, SIGNATURE_TYPE):
                store.blob(file.digest)


def attach(
    store: Store, digest: str, certificate: Certificate, key: SigningKey | None, sbom: Blob | None
) -> str:
    """One artifact holds it all, so that no crash leaves a certificate without its signature."""
    certificate = certificate.model_copy(update={"sbom": sbom.digest if sbom else None})
    statement = Statement.about(store.reference.name, digest, certificate).encode()
    signature = key.sign(statement) if key else b""
    files = {MEDIA_TYPE: statement, SIGNATURE_TYPE: signature, SBOM_TYPE: sbom}
    tag = tags.certificate_tag(digest, statement, signature)
    store.put_artifact(tag, ARTIFACT_TYPE, {kind: file for kind, file in files.items() if file})
    return tag


def _sort_key(evidence: Evidence) -> tuple[int, str, bool, bool]:
    certificate = evidence.certificate
    latest = max(each.started for each in certificate.results)
    return LEVELS.index(certificate.level), latest, bool(certificate.sbom), evidence.is_signed


def _read(store: Store, tag: str, image: RemoteImage, key: PublicKey | None) -> Evidence:
    files, digest = store.artifact(tag), image.manifest.digest
    if MEDIA_TYPE not in files:
        raise Failed("It holds no certificate.")
    content = store.blob(files[MEDIA_TYPE].digest)
    signature = store.blob(files[SIGNATURE_TYPE].digest) if SIGNATURE_TYPE in files else b""
    try:
        statement = Statement.model_validate_json(content)
    except ValidationError as error:
        raise Failed(f"It cannot be read: {first_problem(error)}.") from None
    certificate = statement.predicate
    if certificate.version != Certificate.model_fields["version"].default:
        raise Failed(f"It has version {certificate.version}, which needs a newer torchkiln.")
    content_ids = {certificate.content_id, *(each.content_id for each in certificate.results)}
    if not statement.is_about(digest) or content_ids != {image.config.content_id}:
        raise Failed("It is about another image.")
    # Only the last part counts, so that a mirror may have any prefix.
    names = {each.name.rpartition("/")[2] for each in statement.subject}
    if signature and (name := store.reference.name.rpartition("/")[2]) not in names:
        raise Failed(f"It was signed for the image `{min(names)}`, and this is `{name}`.")
    if tags.certificate_tag(digest, content, signature) != tag:
        raise Failed("It has been changed since it was written.")
    if certificate.sbom != (files[SBOM_TYPE].digest if SBOM_TYPE in files else None):
        raise Failed("The SBOM beside it is not the one that it names.")
    if not reaches(judge(certificate.results).level, certificate.level):
        raise Failed(f"Its checks do not earn the level `{certificate.level}` that it claims.")
    if key and not signature:
        raise Failed("It is not signed.")
    if key and (rejection := key.rejection(content, signature)):
        raise Failed(f"Its signature is not from {key.source}, or not of this text: {rejection}.")
    is_copy = all(each.name != store.reference.name for each in statement.subject)
    return Evidence(tag, certificate, files, is_copy)
