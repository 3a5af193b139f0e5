"""YAML in which every scalar is text, so `24.10`, `no` and `010` stay as they were typed."""

from dataclasses import replace

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from torchkiln.errors import BadInput
from torchkiln.parsing.location import Keys, Location
from torchkiln.parsing.text_file import MAX_BYTES, read_text
from torchkiln.parsing.validation import Null

_MAX_VALUES = 50_000
_MAX_DEPTH = 20
_SYNTAX_FIX = (
    "Indent with spaces, and put quotes around text that has `: `, ` #` or brackets in it, "
    "or that starts with a symbol."
)


def load_yaml(where: Location) -> tuple[object, Location]:
    """Return the file's data, and a location that knows the line of every key in it."""
    node = compose(read_text(where), where)
    converter = _Converter(where)
    data = converter.convert(node, ()) if node else None
    return data, replace(where, lines=converter.lines)


def compose(text: str, where: Location) -> Node | None:
    try:
        node: Node | None = YAML(typ="safe", pure=True).compose(text)
    except MarkedYAMLError as error:
        line = min(error.problem_mark.line + 1, len(text.splitlines()))
        problem = " ".join(filter(None, [error.context, error.problem]))
        raise BadInput(
            f"This is not YAML: {problem}.", _SYNTAX_FIX, where=where.on_line(line)
        ) from None
    except (YAMLError, ValueError, AssertionError) as error:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        cause = f"This is not YAML: {str(error).splitlines()[0]}."
        raise BadInput(cause, _SYNTAX_FIX, where=where.on_line(line)) from None
    except RecursionError:
        raise _too_deep(where) from None
    return node


def _too_deep(where: Location) -> BadInput:
    return BadInput(
        f"This is nested more than {_MAX_DEPTH} levels deep, or an alias contains itself.",
        "Write the values out.",
        where=where,
    )


class _Converter:
    """Counts as it copies, because a few aliases can stand for gigabytes."""

    def __init__(self, where: Location):
        self.where = where
        self.lines: dict[Keys, int] = {}
        self.values = self.characters = 0

    def convert(self, node: Node, keys: Keys, depth: int = 0) -> object:
        self._count(node, depth)
        self.lines.setdefault(keys, node.start_mark.line + 1)
        if isinstance(node, SequenceNode):
            return [self.convert(item, (*keys, i), depth + 1) for i, item in enumerate(node.value)]
        if isinstance(node, MappingNode):
            return self._mapping(node, keys, depth + 1)
        if getattr(node, "style", None) or node.value not in ("", "null", "~"):
            return node.value
        return Null(node.value) if node.value else None

    def _mapping(self, node: MappingNode, keys: Keys, depth: int) -> dict[str, object]:
        merged: dict[str, object] = {}
        own: dict[str, object] = {}
        for key, value in node.value:
            self._count(key, depth)
            if not isinstance(key, ScalarNode):
                cause = "A key must be plain text."
                raise BadInput(cause, "Put quotes around `{{ ... }}`.", where=self._at(key))
            if key.value == "<<":
                for other in value.value if isinstance(value, SequenceNode) else [value]:
                    if not isinstance(other, MappingNode):
                        raise BadInput("`<<` merges mappings only.", where=self._at(key))
                    self._count(other, depth)
                    merged = self._mapping(other, keys, depth + 1) | merged
            elif key.value in own:
                raise BadInput(
                    f"`{key.value}` is given twice; the first is on line "
                    f"{self.lines[*keys, key.value]}.",
                    "Merge the two. If the second begins a new step, put `- ` before it.",
                    where=self._at(key),
                )
            else:
                self.lines[*keys, key.value] = key.start_mark.line + 1
                own[key.value] = self.convert(value, (*keys, key.value), depth)
        return merged | own

    def _count(self, node: Node, depth: int) -> None:
        self.values += 1
        self.characters += len(node.value) if isinstance(node, ScalarNode) else 0
        if depth > _MAX_DEPTH:
            raise _too_deep(self._at(node))
        if self.values > _MAX_VALUES or self.characters > MAX_BYTES:
            raise BadInput(
                f"With its aliases expanded, this file is past the limit of 1 MB "
                f"or {_MAX_VALUES:,} values.",
                "Use fewer aliases. Images share steps through `parent`.",
                where=self._at(node),
            )

    def _at(self, node: Node) -> Location:
        return self.where.on_line(node.start_mark.line + 1)
