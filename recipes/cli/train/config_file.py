"""Reads a training recipe: a YAML file whose keys are the flags' names."""

import argparse
import difflib
from pathlib import Path
from typing import Any

from ...errors import BadInput
from ...machine import installed
from .. import library
from . import values
from .config import OPTIONS, parse, takes_several

MAX_BYTES = 2**20
PROFILERS = ("torch", "nsys")
_OF_THE_COMMAND = {"out": values.path, "profile": values.one_of(PROFILERS)}
_KEYS = [*(name for name, option in OPTIONS.items() if option.metadata["about"]), *_OF_THE_COMMAND]
_FORM = "Write one `option: value` on each line."


def read(name_or_path: str) -> dict[str, Any]:
    path, options = library.find(name_or_path), dict[str, Any]()
    root = _compose(path)
    if root is None or root.id != "mapping":
        raise BadInput(f"{path}:1: the file holds no options. {_FORM}")
    for key, node in root.value:
        place, name = f"{path}:{key.start_mark.line + 1}", str(key.value).lstrip("-")
        name = name.replace("-", "_")
        if name not in _KEYS:
            raise BadInput(f"{place}: there is no option {key.value!r:.60}. {_hint(name)}")
        if name in options:
            raise BadInput(f"{place}: {key.value} is given twice. Keep one.")
        try:
            options[name] = _value(name, node)
        except argparse.ArgumentTypeError as error:
            raise BadInput(f"{place}: {key.value}: {error}.") from None
    return {name: value for name, value in options.items() if value is not None}


def _compose(path: Path) -> Any:
    """Nodes keep their lines, and their text: to YAML, 1e-4 is no number and `no` is false."""
    if not installed("yaml"):
        raise BadInput("--config needs PyYAML, which comes with transformers. Add that.")
    import yaml

    try:
        with path.open("rb") as file:
            if len(content := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise BadInput(f"{path} has over {MAX_BYTES:,} bytes. Is it data? {_FORM}")
        return yaml.compose(content, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise BadInput(f"{path}:{line}: this is not YAML: {error.problem}. {_FORM}") from None
    except (yaml.YAMLError, RecursionError):
        raise BadInput(f"{path} is not YAML in UTF-8. Save it as UTF-8.") from None
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}.") from None


def _value(name: str, node: Any) -> object:
    if node.tag.endswith(":null"):
        return None
    several = node.id == "sequence" and name in OPTIONS and takes_several(name)
    if any(item.id != "scalar" for item in (node.value if several else [node])):
        raise argparse.ArgumentTypeError("write a plain value here")
    if name in _OF_THE_COMMAND:
        return _OF_THE_COMMAND[name](node.value)
    return parse(name, [item.value for item in node.value] if several else node.value)


def _hint(name: str) -> str:
    if name.removeprefix("no_") in _KEYS:
        return f"Write `{name.removeprefix('no_').replace('_', '-')}: false`."
    if close := difflib.get_close_matches(name.lower(), _KEYS, n=1):
        return f"Did you mean {close[0].replace('_', '-')}?"
    return "`recipes train --help` lists them all."
