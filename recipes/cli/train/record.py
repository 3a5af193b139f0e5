"""run.json: the record of a run, with all that is needed to resume or repeat it."""

import json
import os
from dataclasses import asdict
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from ...errors import BadInput
from ...files import write_atomically
from ...machine import Machine
from .config import Config, fixed_options, flag

FORMAT = {"format": "torchkiln.run", "version": 1}
NAME = "run.json"
IMAGE = {"name": "TORCHKILN_IMAGE", "inputs": "TORCHKILN_INPUTS", "ref": "TORCHKILN_IMAGE_REF"}
Files = list[dict[str, Any]]


def read(path: Path) -> dict[str, Any]:
    path = path / NAME if path.is_dir() else path
    try:
        record: dict[str, Any] = json.loads(path.read_text(encoding="utf-8-sig"))
        if {key: record[key] for key in FORMAT} != FORMAT:
            raise ValueError(f"it is {record['format']}, version {record['version']}")
        return record | {
            "config": dict(record["config"]),
            "image": dict(record["image"]),
            "starts": list(record["starts"]),
            "data": [file | {"sha256": str(file["sha256"])} for file in record["data"]],
        }
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BadInput(
            f"{path} is not the record of a run, in version {FORMAT['version']}: {error}. "
            f"Give the {NAME} from a run's folder."
        ) from None


def image() -> dict[str, str | None]:
    return {key: os.getenv(variable) for key, variable in IMAGE.items()}


def check_same_data(record: dict[str, Any], data: Files, fix: str) -> None:
    now, then = ([file["sha256"] for file in files] for files in (data, record["data"]))
    if now != then:
        changed = next((file for file in data if file["sha256"] not in then), data[0])
        raise BadInput(
            f"{changed['path']}: --data has the checksums {_short(now)}, and the recorded run had "
            f"{_short(then)}. {fix}"
        )


def check_resumable(record: dict[str, Any], config: Config, data: Files, out: Path) -> None:
    fix = "To resume it, give the same. To start afresh, choose another --out."
    for name in fixed_options():
        if (now := getattr(config, name)) != (then := record["config"].get(name)):
            raise BadInput(f"{out} holds a run with {flag(name)} {then}, not {now}. {fix}")
    check_same_data(record, data, fix)


def write(
    out: Path, config: Config, data: Files, eval_data: Files, machine: Machine, steps_done: int
) -> None:
    """The top level describes this start. `starts` keeps the earlier ones too."""
    start = {
        "config": asdict(config),
        "image": image(),
        "versions": machine.versions(),
        "hardware": machine.hardware(),
    }
    now = datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
    earlier = read(out / NAME)["starts"] if steps_done else []
    record = FORMAT | start | {"seed": config.seed, "data": data, "eval_data": eval_data}
    record["starts"] = [*earlier, {"time": now, "steps_done": steps_done, **start}]
    write_atomically(out / NAME, json.dumps(record, indent=2) + "\n")


def _short(checksums: list[str]) -> str:
    return ", ".join(checksum[:12] for checksum in checksums)
