"""What the shipped llm:cuda costs to push: at first, and after a change."""

from pathlib import Path

from benchmarks.by_hand import builder_like
from benchmarks.figures import Figure, Target, interleaved
from benchmarks.lab import CHECKOUT, Lab
from benchmarks.moved_bytes import layers_of, moved
from tests.support.registries import distribution
from torchkiln.formats.lock import Lock


def change(lab: Lab, repeats: int) -> list[Figure]:
    root, llm = _workspace(lab, "cuda"), lab.name("llm")
    chosen, image = f"--image={llm}:cuda", f"torchkiln/{llm}:cuda"
    nlp, spec = (root / "images" / name / "image.yaml" for name in (lab.name("nlp"), llm))
    shipped = nlp.read_text()
    newest = _lock(CHECKOUT / "images/llm").packages["transformers"]

    def build_with(transformers: str) -> list[str]:
        nlp.write_text(shipped.replace("[transformers,", f'["{transformers}",'))
        lab.build(root, "build", chosen)
        return layers_of(lab.engine, image)

    older = build_with(f"transformers<{newest}")
    build_with(f"transformers=={newest}")
    upgrade = moved(lab.engine, older, image)
    lock = _lock(spec.parent)
    added = {n: v for n, v in lock.packages.items() if n not in lock.base.packages}
    by_hand = builder_like(lab, root / "build" / llm / "cuda/Dockerfile", added)
    by_hand("pip", [f"{name}=={version}" for name, version in added.items()], f"{image}-by-hand")
    whole = [moved(lab.engine, older, f"{image}-by-hand").pushed_mb]
    work = "Upgrade transformers in `llm:cuda`: to push"
    return [
        Figure(work, "MB", [upgrade.pushed_mb], Target("times less", 10), "pip", whole),
        Figure("To pull, on the classic store", "MB", [upgrade.pulled_mb], None, "pip", whole),
    ]


def first_push(lab: Lab, repeats: int) -> list[Figure]:
    """Each push goes to a new registry, so that no layer can be mounted from an earlier one."""
    root, llm = _workspace(lab, "upload"), lab.name("llm")
    spec = root / "images" / lab.name("pytorch") / "image.yaml"
    spec.write_text(spec.read_text().replace("certify: gpu", "certify: cpu"))
    test = ["test", "--force", f"--image={llm}:cuda"]
    lab.build(root, "build", *test)  # What is learnt once about an image is not measured.

    def ours(repeat: int) -> tuple[float, float]:
        with distribution(lab.folder / "empty") as host:
            env = lab.docker_env | {"TORCHKILN_REGISTRY": f"{host}/bench"}
            return lab.invoke(root, *test, "push", env=env).seconds, 0

    def by_hand(repeat: int) -> tuple[float, float]:
        testing = lab.build(root, *test).seconds
        with distribution(lab.folder / "empty") as host:
            lab.engine.tag(f"torchkiln/{llm}:cuda", tag := f"{host}/{llm}:cuda")
            return testing, lab.observe(["docker", "push", tag], root, lab.docker_env).seconds

    together, apart = interleaved(repeats, ours, by_hand)
    whole, (testing, pushing) = list(map(sum, together)), zip(*apart, strict=True)
    added = [both - alone for both, alone in zip(whole, testing, strict=True)]
    in_turn, no_slower = list(map(sum, apart)), Target("times less", 1)
    return [
        Figure("`test push` of `llm:cuda`", "s", whole, no_slower, "then `docker push`", in_turn),
        Figure("What the push adds to `test`", "s", added, no_slower, "`docker push`", pushing),
    ]


def _workspace(lab: Lab, name: str) -> Path:
    root = lab.workspace(name)
    for image, parent in (("pytorch", ""), ("nlp", "pytorch"), ("llm", "nlp")):
        lab.copy_image(image, root, lab.name(image), lab.name(parent))
    return root


def _lock(folder: Path) -> Lock:
    return Lock.parse((folder / "cuda.lock.json").read_bytes(), folder)
