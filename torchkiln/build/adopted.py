"""An existing Dockerfile, built as it is to serve as a base."""

from collections.abc import Callable

from docker.utils.build import exclude_paths

from torchkiln.build.site import Site, StepLabel, read_secrets
from torchkiln.hashing import canonical_json, digest_of, hash_file
from torchkiln.spec.image import Adoption
from torchkiln.spec.trees import Tree
from torchkiln.spec.variant import Variant


def adopted_digest(root: Variant, adoption: Adoption) -> str:
    """A hash of the Dockerfile, its arguments, and the files in its build context."""
    context = Tree(root.where.find(adoption.context), root.where.root)
    ignore_file = context.top / ".dockerignore"
    lines = ignore_file.read_text("utf-8-sig").splitlines() if ignore_file.exists() else []
    patterns = [line.strip() for line in lines if line.strip() and not line.startswith("#")]
    offered = {context.top / name for name in exclude_paths(str(context.top), patterns)}
    files = [
        context.describe(path, modes=False)
        for path in context.entries()
        if path in offered and path != root.where.file and not path.is_dir()
    ]
    dockerfile = hash_file(root.where.find(adoption.file))
    return digest_of(canonical_json([dockerfile, adoption.target, root.args, files]))


def build_adopted(
    site: Site,
    root: Variant,
    adoption: Adoption,
    tag: str,
    platform: str,
    report: Callable[[str], None],
) -> None:
    where = root.base_where
    site.build(
        root.output.adopted,
        lambda instruction: StepLabel(f"`{instruction.text[:100]}` in {adoption.file}", where),
        report,
        dockerfile=root.where.find(adoption.file),
        context=root.where.find(adoption.context),
        target=adoption.target,
        arguments=root.args,
        secrets=read_secrets(dict.fromkeys(adoption.secrets, where)),
        platform=platform,
        tag=tag,
    )
