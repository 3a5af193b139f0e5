"""Writes a user's text into a Dockerfile so that it arrives as the same text."""

import json
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence

from torchkiln.credentials import without_credentials
from torchkiln.hashing import hash_data
from torchkiln.spec.steps.env import Extension

_ARCHIVES = (
    r"https?://(([a-z0-9-]+\.)*(archive|security|ports)\.ubuntu\.com/ubuntu(-ports)?"
    r"|(deb|security)\.debian\.org/debian)"
)
_MAX_COMMENT = 300
BASH = ["/bin/bash", "-o", "pipefail", "-c"]
STEP_SHELL = ["python3", "-ISB", "/dev/kiln-tools/layer.py", *BASH]


def comment(text: object) -> str:
    printable = "".join(c if c.isprintable() else " " for c in without_credentials(str(text)))
    return printable[:_MAX_COMMENT]


def passed_texts(texts: Iterable[str]) -> dict[str, str]:
    """A Dockerfile value cannot hold a line break, so such text is passed as a build argument."""
    return {f"KILN_TEXT_{hash_data(t)[:8]}": t for t in texts if not t.isprintable()}


def value(text: str) -> str:
    return f'"{_within_quotes(text)}"'


def extension(setting: Extension, name: str) -> str:
    """With no separator left dangling when the variable is unset: that would add `.` to a path."""
    separator = _within_quotes(setting.separator)
    before, after = (
        separator.join(map(_within_quotes, part)) for part in (setting.prepend, setting.append)
    )
    if before:
        return f'"{before}${{{name}:+{separator}${name}}}{separator + after if after else ""}"'
    return f'"${{{name}:+${{{name}}}{separator}}}{after}"' if after else f'"${name}"'


def json_array(items: Sequence[str]) -> str:
    return f"[{', '.join(map(_json_string, items))}]"


def script(command: str, variables: Mapping[str, str], secrets: Sequence[str]) -> str:
    """What follows RUN: plain shell where Docker would leave it alone, and otherwise JSON."""
    command = command.strip("\n")
    prelude = [f"export {name}={shlex.quote(text)}" for name, text in variables.items()]
    prelude += [f'{name}="$(cat /run/secrets/{name})"; export {name}' for name in secrets]
    if all(map(_is_plain, [*prelude, command])):
        return "; \\\n    ".join([*prelude, command])
    lines = "\n".join(["set -e", *prelude, command]).split("\n")
    # Docker drops a continued line that starts with #, even within a string.
    spelled = (re.sub(r"^( *)#", r"\1\\u0023", _json_string(line)[1:-1]) for line in lines)
    return json_array(STEP_SHELL)[:-1] + ', "\\\n' + "\\n\\\n".join(spelled) + '"]'


def archive_substitution(mirror: str) -> str:
    """A sed command that points the distribution's own archives at `mirror`."""
    replacement = re.sub(r"([\\&#])", r"\\\1", mirror.rstrip("/"))
    return f"s#{_ARCHIVES}#{replacement}#g"


def _within_quotes(text: str) -> str:
    if passed := passed_texts([text]):
        return f"${{{next(iter(passed))}}}"
    return re.sub(r'([\\$"])', r"\\\1", text)


def _json_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=not text.isprintable())


def _is_plain(line: str) -> bool:
    return line.isprintable() and not re.search(r"^(\s|\[|--|#)|<<|[\\\s]$", line)
