"""Checkpoints: a folder for each saved step, written atomically."""

import json
import shutil
from pathlib import Path

from ..errors import BadInput, Failed
from ..files import publish_folder, write_atomically
from .trainer import Trainer

FORMAT = {"format": "torchkiln.checkpoint", "version": 1}
KEPT = 2


def latest(root: Path) -> Path | None:
    return max(root.glob("step-*"), default=None)


def save(trainer: Trainer, root: Path) -> Path:
    world, strategy = trainer.world, trainer.strategy
    temporary, folder = root / ".draft", root / f"step-{trainer.steps_done:09}"
    about = FORMAT | {
        "steps_done": trainer.steps_done,
        "layout": strategy.layout(),
        "scaler": strategy.scaler.state_dict(),
    }

    def begin() -> None:
        shutil.rmtree(temporary, ignore_errors=True)
        temporary.mkdir(parents=True)

    def finish() -> None:
        write_atomically(temporary / "checkpoint.json", json.dumps(about))
        publish_folder(temporary, folder)
        for old in sorted(root.glob("step-*"))[:-KEPT]:
            shutil.rmtree(old.rename(temporary))  # Renamed first: half a checkpoint must not count.

    world.on_first_rank(begin)
    strategy.save(temporary)
    world.barrier()
    world.on_first_rank(finish)
    return folder


def load(trainer: Trainer, folder: Path) -> None:
    strategy = trainer.strategy
    try:
        about = json.loads((folder / "checkpoint.json").read_text())
        if {key: about.get(key) for key in FORMAT} != FORMAT:
            raise BadInput(f"{folder} is in another format. Resume it in the image that wrote it.")
        if about["layout"] != strategy.layout():
            raise BadInput(
                f"{folder} can be resumed only by {about['layout']}, not by {strategy.layout()}. "
                "Resume as the run began."
            )
        strategy.load(folder)
    except (OSError, json.JSONDecodeError, Failed) as error:
        raise BadInput(
            f"{folder} is damaged: {error}. Move it away to resume from the one before."
        ) from None
    trainer.steps_done = about["steps_done"]
    if about["scaler"]:
        strategy.scaler.load_state_dict(about["scaler"])
