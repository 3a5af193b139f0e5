"""Reads what an image has installed, once per content."""

from pathlib import Path

from torchkiln.engine import Engine
from torchkiln.formats.image import ImageConfig
from torchkiln.formats.inventory import Inventory
from torchkiln.formats.results import PackageDetails
from torchkiln.lock.probes import CachedRunner


def read_inventory(engine: Engine, image: str, config: ImageConfig, home: Path) -> Inventory:
    return Inventory(**CachedRunner(engine, image, config, home).ask("inventory", user="0"))


def read_details(engine: Engine, image: str, config: ImageConfig, home: Path) -> PackageDetails:
    runner = CachedRunner(engine, image, config, home)
    return PackageDetails(**runner.ask("package_details", user="0"))
