"""An existing Dockerfile, built as it is to serve as a base."""

from collections.abc import Callable
from pathlib import Path

from torchkiln.build.dockerignore import offered_files
from torchkiln.build.edits import InputsChanged, watch
from torchkiln.build.site import Site, StepLabel, read_secrets
from torchkiln.hashing import canonical_json, digest_of, hash_file
from torchkiln.spec.image import Adoption
from torchkiln.spec.trees import Tree
from torchkiln.spec.variant import Variant


def adopted_digest(root: Variant, adoption: Adoption) -> str:
    """A hash of the Dockerfile, its arguments, and the files in its build context."""
    context = Tree(root.where.find(adoption.context), root.where.root)
    files = [context.describe(path, modes=False) for path in _context_files(root, adoption)]
    dockerfile = hash_file(root.where.find(adoption.file))
    return digest_of(canonical_json([dockerfile, adoption.target, root.args, files]))


def build_adopted(
    site: Site,
    root: Variant,
    adoption: Adoption,
    tag: str,
    platform: str,
    report: Callable[[str], None],
    digest: str | None = None,
) -> None:
    """`digest` is what `adopted_digest` gave when the tag was chosen."""
    where, dockerfile = root.base_where, root.where.find(adoption.file)
    require_unchanged = watch(lambda: [dockerfile, *_context_files(root, adoption)], where.root)
    if digest and digest != adopted_digest(root, adoption):
        raise InputsChanged(f"The files of {adoption.file} changed during the build.")
    site.build(
        root.output.adopted,
        lambda instruction: StepLabel(f"`{instruction.text[:100]}` in {adoption.file}", where),
        report,
        dockerfile=dockerfile,
        context=root.where.find(adoption.context),
        target=adoption.target,
        arguments=root.args,
        secrets=read_secrets(dict.fromkeys(adoption.secrets, where)),
        platform=platform,
        tag=tag,
    )
    try:
        require_unchanged()
    except InputsChanged:
        site.engine.untag(tag)
        raise


def _context_files(root: Variant, adoption: Adoption) -> list[Path]:
    context = Tree(root.where.find(adoption.context), root.where.root)
    offered = offered_files(context.top, root.where.find(adoption.file), root.where.root)
    return [
        path
        for path in context.entries()
        if path in offered and path != root.where.file and not path.is_dir()
    ]
