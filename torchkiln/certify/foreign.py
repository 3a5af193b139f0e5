"""Certifies an image that torchkiln did not build, by mounting the recipes into it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from torchkiln.build.inputs import recipe_files, workspace_recipes
from torchkiln.build.tools import copy_files
from torchkiln.certify.image.runner import launch_env
from torchkiln.certify.image.suite import ImageSuite
from torchkiln.certify.recipe_suite import RecipeSuite
from torchkiln.certify.records import TestedImage
from torchkiln.formats.checks import is_image_check
from torchkiln.formats.results import Results, SpecFacts
from torchkiln.launch.job import Job, Mount
from torchkiln.launch.launcher import Launcher

_PLACE = "/opt/torchkiln"


def certify_foreign(
    suite: ImageSuite,
    reference: str,
    launcher: Launcher,
    job: Job,
    only: Sequence[str],
    root: Path,
    logs: Path,
) -> list[Results]:
    """`job` would run the recipes if the image had them. `root` may add a workspace's own."""
    checks = [name for name in only if is_image_check(name)]
    recipes = [name for name in only if name not in checks]
    tested, results = TestedImage(suite.config.content_id, reference=reference), []
    if checks or not only:
        results.append(tested.results(suite.run(checks, logs), packages=suite.detailed_packages))
    if any(each.failures for each in results) or (only and not recipes):
        return results
    with TemporaryDirectory(prefix="torchkiln-") as scratch:
        copy_files(recipe_files(root), package := Path(scratch, "kiln_recipes"))
        path = ":".join(filter(None, [_PLACE, suite.config.env.get("PYTHONPATH")]))
        mounted = replace(
            job,
            command=["python3", "-m", "kiln_recipes", *job.command[1:]],
            env={**job.env, **launch_env(suite.config), "PYTHONPATH": path},
            mounts=[Mount(str(package), f"{_PLACE}/kiln_recipes")],
        )
        base = suite.base.image if suite.base else None
        own = [file.stem.replace("_", "-") for file in workspace_recipes(root)]
        spec = SpecFacts(base=base or "", certify="cpu", own_recipes=own)
        bare_base = (lambda: base) if base else None
        trained = RecipeSuite(suite.image, launcher, mounted, logs, spec, (), bare_base).run(
            recipes
        )
    return [*results, tested.results(trained)]
