"""Finds what `clean` can remove from the engine: only what this `home`'s ledger lists."""

import time
from collections.abc import Collection, Iterator
from functools import partial

from torchkiln import terminal
from torchkiln.build.base_images import start_tag
from torchkiln.build.ledger import Ledger
from torchkiln.engine import Engine
from torchkiln.engine.containers import TEMPORARY_LABEL
from torchkiln.engine.storage import bytes_freed
from torchkiln.files import remove
from torchkiln.formats.ledger import MadeImage
from torchkiln.pipeline.clean.waste import Waste

_START_SECONDS = 600


def leftovers(engine: Engine, ledger: Ledger, in_use: Collection[str]) -> Iterator[Waste]:
    """Containers come first, since they hold their images."""
    made = ledger.images().values()
    in_use = {*in_use, *map(start_tag, in_use)}
    yield from _containers(engine, {image.id for image in made})
    tags = engine.image_tags()
    going: dict[str, list[str]] = {}
    for image in made:
        names = tags.get(image.id)
        if names is not None and (not names or image.tag in set(names).difference(in_use)):
            going.setdefault(image.id, []).extend(_our_names(image, names))
    wholly = [image for image, names in going.items() if set(names) == set(tags[image])]
    sizes = bytes_freed({image: engine.history(image) for image in tags if wholly}, wholly)
    for image_id, names in going.items():
        remove_it = partial(_remove_image, engine, list(dict.fromkeys(names)) or [image_id])
        yield Waste("image", names[-1] if names else image_id, sizes.get(image_id, 0), remove_it)


def forget_what_is_gone(engine: Engine, ledger: Ledger) -> None:
    tags = engine.image_tags()
    for file, image in ledger.images().items():
        if image.id not in tags:
            remove(file)


def _containers(engine: Engine, images: Collection[str]) -> Iterator[Waste]:
    """One that runs may be someone's training. If it is not, it ends at its own time limit."""
    for container in engine.containers(TEMPORARY_LABEL):
        never_started = (
            container.state == "created" and container.created < time.time() - _START_SECONDS
        )
        if container.image_id in images and (
            never_started or container.state in ("exited", "dead")
        ):
            yield Waste(
                "container", container.name, 0, partial(engine.remove_container, container.name)
            )


def _our_names(image: MadeImage, names: list[str]) -> list[str]:
    """The tag that has the inputs' hash, after the short one if that names the same image."""
    return [name for name in (image.tag.rpartition("-")[0], image.tag) if name in names]


def _remove_image(engine: Engine, names: list[str]) -> bool:
    for name in names:
        if not engine.remove_image(name):
            terminal.say(f"Keeping {name}: a container or another image uses it.")
            return False
    return True
