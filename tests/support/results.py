"""Results as machines that we lack would write them."""

from torchkiln.certify.verdict import judge
from torchkiln.formats.certificate import Certificate
from torchkiln.formats.checks import IMAGE_CHECKS, REQUIRED_RECIPES
from torchkiln.formats.results import Check, Gpu, Hardware, Results, SpecFacts

CONTENT = "sha256:" + "c" * 64


def results_on(gpus=0, content_id=CONTENT, **changes):
    """All checks passed; `changes` alters the last recipe."""
    devices = [("cpu", "gloo", 2), *([("cuda", "nccl", gpus)] if gpus else [])]
    recipes = [
        Check(name=name, status="passed", device=device, backend=backend, ranks=ranks, nodes=1)
        for device, backend, ranks in devices
        for name in REQUIRED_RECIPES
    ]
    recipes[-1] = recipes[-1].model_copy(update=changes)
    gpu = Gpu(name="Test GPU", capability="9.0", memory_mib=1)
    common = {
        "image": "app",
        "variant": "default",
        "content_id": content_id,
        "conditions": "checks",
        "started": "2026-01-01T00:00:00Z",
        "seconds": 1,
    }
    return [
        Results(
            suite="image",
            origin=SpecFacts(base=f"cpu@{CONTENT}", certify="cpu"),
            checks=[Check(name=name, status="passed") for name in IMAGE_CHECKS],
            **common,
        ),
        Results(
            suite="recipes",
            checks=recipes,
            hardware=Hardware(arch="x86_64", cpu="Test CPU", cores=2, gpus=[gpu] * gpus),
            **common,
        ),
    ]


def certificate_on(gpus, config, packages=None, **claims):
    """Of the image with this configuration, at the level that so many GPUs earn."""
    checks, recipes = results_on(gpus, config.content_id)
    results = [
        checks.model_copy(
            update={"packages": packages, "waivers": list(claims.get("waivers", ()))}
        ),
        recipes,
    ]
    return Certificate(
        platform=config.platform,
        content_id=config.content_id,
        level=judge(results).level,
        hardware=recipes.hardware,
        results=results,
        **claims,
    )
