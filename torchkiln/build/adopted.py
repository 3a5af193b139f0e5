"""An existing Dockerfile, built as it is to serve as a base."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from torchkiln.build.dockerignore import offered_files
from torchkiln.build.edits import InputsChanged, watch
from torchkiln.build.from_lines import from_images, with_images
from torchkiln.build.site import Site, StepLabel, read_secrets
from torchkiln.files import remove, write_atomically
from torchkiln.formats.lock import BasePin
from torchkiln.hashing import canonical_json, digest_of, hash_file
from torchkiln.reference import Reference
from torchkiln.spec.image import Adoption
from torchkiln.spec.trees import Tree
from torchkiln.spec.variant import Variant


def adopted_digest(root: Variant, adoption: Adoption, from_digests: dict[str, str] | None) -> str:
    """A hash of the Dockerfile, its arguments, what it starts from, and its context's files."""
    context = Tree(root.where.find(adoption.context), root.where.root)
    files = list(map(context.describe, _context_files(root, adoption)))
    dockerfile = hash_file(root.where.find(adoption.file))
    starts = [from_digests] if from_digests else []
    return digest_of(canonical_json([dockerfile, adoption.target, root.args, files, *starts]))


def adopted_from(root: Variant, adoption: Adoption) -> list[str]:
    """The images in its FROM lines."""
    return from_images(_text(root.where.find(adoption.file)), root.args)


def build_adopted(
    site: Site,
    root: Variant,
    adoption: Adoption,
    tag: str,
    pin: BasePin,
    report: Callable[[str], None],
    use_cache: bool,
) -> None:
    from_digests = pin.from_digests
    where, dockerfile = root.base_where, root.where.find(adoption.file)
    require_unchanged = watch(lambda: [dockerfile, *_context_files(root, adoption)], where.root)
    if pin.digest != adopted_digest(root, adoption, from_digests):
        raise InputsChanged(f"The files of {adoption.file} changed during the build.")
    site.build(
        root.output.adopted,
        lambda instruction: StepLabel(f"`{instruction.text[:100]}` in {adoption.file}", where),
        report,
        dockerfile=_pinned(site, root, dockerfile, from_digests) if from_digests else dockerfile,
        use_cache=use_cache,
        context=root.where.find(adoption.context),
        target=adoption.target,
        arguments=root.args,
        secrets=read_secrets(dict.fromkeys(adoption.secrets, where)),
        platform=pin.platform,
        tag=tag,
    )
    try:
        require_unchanged()
    except InputsChanged:
        site.engine.untag(tag)
        raise


def _pinned(site: Site, root: Variant, dockerfile: Path, digests: dict[str, str]) -> Path:
    """A copy whose FROM lines name the digests, with its own ignore file beside it."""
    pinned = {
        image: str(replace(Reference.parse(image), digest=digest).through(site.settings.mirrors))
        for image, digest in digests.items()
    }
    copy = root.output.adopted / "Dockerfile"
    text = with_images(_text(dockerfile), root.args, pinned)
    write_atomically(copy, text.encode(errors="surrogateescape"))
    remove(ignored := copy.with_name("Dockerfile.dockerignore"))
    if (own := dockerfile.with_name(f"{dockerfile.name}.dockerignore")).exists():
        shutil.copyfile(own, ignored)
    return copy


def _text(dockerfile: Path) -> str:
    return dockerfile.read_text("utf-8-sig", "surrogateescape")


def _context_files(root: Variant, adoption: Adoption) -> list[Path]:
    context = Tree(root.where.find(adoption.context), root.where.root)
    offered = offered_files(context.top, root.where.find(adoption.file), root.where.root)
    return [
        path
        for path in context.entries()
        if path in offered and path != root.where.file and not path.is_dir()
    ]
