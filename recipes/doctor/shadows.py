"""Finds modules outside the image that shadow the image's own packages."""

import os
import pkgutil
import site
import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import PathFinder

from ..suite.catalog import INSTALLED_NAME
from .facts import Shadow

USER_SITE = "~/.local"
# Names that careless wheels leave in site-packages, and ones that are meant to be replaced.
HARMLESS = {
    *("benchmarks", "conftest", "docs", "examples", "scripts", "setup", "test", "tests", "tools"),
    *("sitecustomize", INSTALLED_NAME),
}


def find() -> Iterator[Shadow]:
    real = os.path.realpath
    own = [real(path) for path in (sysconfig.get_path("stdlib"), *site.getsitepackages())]
    sources = {real(entry): "PYTHONPATH" for entry in os.getenv("PYTHONPATH", "").split(os.pathsep)}
    sources |= {real(os.curdir): "the working directory"}
    sources |= {real(site.getusersitepackages()): USER_SITE}
    search = list(dict.fromkeys(map(real, sys.path)))
    for module in sorted({found.name for found in pkgutil.iter_modules(own)} - HARMLESS):
        for folder in search:
            spec = PathFinder.find_spec(module, [folder])
            if spec and spec.origin:
                if folder in sources and folder not in own:
                    yield Shadow(module, sources[folder], spec.origin)
                break
