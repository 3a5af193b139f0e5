"""How a recipe declares itself.

Declarations are read from the source, not by importing it. So listing and planning need no torch,
and the only process that runs a recipe's code is a rank, which may crash or hang.
"""

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..ranks.launch import MAX_RANKS

if TYPE_CHECKING:
    from .trial import Trial

Body = Callable[["Trial"], str]


@dataclass(frozen=True)
class Needs:
    ranks: int = 1
    gpus: int = 0
    capability: float = 0.0
    libraries: Sequence[str] = ()
    seconds: float = 180
    nodes: int = 1
    one_node: bool = False
    env: Mapping[str, str] | None = None

    def __str__(self) -> str:
        parts = [
            {0: "", 1: "a GPU"}.get(self.gpus, f"{self.gpus} GPUs"),
            f"capability {self.capability}" if self.capability else "",
            f"{self.ranks} ranks" if self.ranks > 1 else "",
            f"{self.nodes} nodes" if self.nodes > 1 else "",
            *self.libraries,
        ]
        return ", ".join(filter(None, parts))


@dataclass(frozen=True)
class Recipe:
    function: str
    path: Path
    summary: str = ""
    needs: Needs = field(default_factory=Needs)
    fault: str | None = None
    """Why the declaration cannot be used. Such a recipe fails without being run."""

    @property
    def name(self) -> str:
        words = "".join(c if c.isascii() and c.isalnum() else " " for c in self.function).split()
        return "-".join(words).lower() or "unnamed"

    def as_json(self) -> dict[str, object]:
        return {
            "name": self.name,
            "summary": self.summary,
            "file": str(self.path),
            "needs": asdict(self.needs),
            "fault": self.fault,
        }


def recipe(
    *,
    ranks: int = 1,
    gpus: int = 0,
    capability: float = 0.0,
    libraries: Sequence[str] = (),
    seconds: float = 180,
    nodes: int = 1,
    one_node: bool = False,
    env: Mapping[str, str] | None = None,
) -> Callable[[Body], Body]:
    """Marks a top-level function as a recipe. Every argument must be a literal.

    ranks: the minimum number of ranks.
    gpus: the minimum number of GPUs on each node. With 0, it runs on CPU too.
    capability: the minimum compute capability, when it runs on a GPU.
    libraries: top-level modules, without which it is listed as not run.
    seconds: its time limit.
    nodes: the minimum number of nodes.
    one_node: its ranks must share a folder, so each node runs it separately.
    env: variables that must be set before the process group starts. It gets ranks of its own.
    """
    return lambda body: body


def read(path: Path) -> list[Recipe]:
    try:
        module = ast.parse(path.read_bytes(), str(path))
    except SyntaxError as error:
        return [Recipe(path.stem, path, fault=f"{path}:{error.lineno}: {error.msg}")]
    except (OSError, ValueError) as error:
        return [Recipe(path.stem, path, fault=f"{path} cannot be read: {error}")]
    fault = (
        f"{path} declares no recipe. Put @recipe() on a top-level function, "
        "or begin the file's name with _ if it is a helper."
    )
    return list(_declared(module, path)) or [Recipe(path.stem, path, fault=fault)]


def _declared(module: ast.Module, path: Path) -> Iterator[Recipe]:
    for function in module.body:
        if not isinstance(function, ast.FunctionDef):
            continue
        for decorator in function.decorator_list:
            called = decorator.func if isinstance(decorator, ast.Call) else decorator
            if ast.unparse(called).rpartition(".")[2] != "recipe":
                continue
            summary = (ast.get_docstring(function) or "").partition("\n")[0]
            try:
                yield Recipe(function.name, path, summary, _needs(decorator))
            except ValueError as error:
                yield Recipe(function.name, path, fault=f"{path}:{decorator.lineno}: {error}")


def _needs(decorator: ast.expr) -> Needs:
    if not isinstance(decorator, ast.Call) or decorator.args:
        raise ValueError("write @recipe() or @recipe(ranks=2): brackets, and keywords only")
    defaults = {need.name: need.default for need in fields(Needs)}
    values: dict[str, Any] = {}
    for keyword in decorator.keywords:
        if keyword.arg not in defaults:
            raise ValueError(f"@recipe takes {', '.join(defaults)}, not {keyword.arg}")
        try:
            value = ast.literal_eval(keyword.value)
        except ValueError:
            value = None
        if not _fits(keyword.arg, value):
            example = (defaults | {"libraries": ["apex"], "env": {"NAME": "1"}})[keyword.arg]
            raise ValueError(f"{ast.unparse(keyword)} must be a literal such as {example}")
        values[keyword.arg] = value
    return Needs(**values)


def _fits(need: str, value: object) -> bool:
    if need == "libraries":
        return isinstance(value, list | tuple) and all(
            isinstance(name, str) and name.isidentifier() for name in value
        )
    if need == "env":
        return isinstance(value, dict) and all(
            isinstance(name, str) and name.isidentifier() and isinstance(text, str)
            for name, text in value.items()
        )
    if need == "one_node":
        return isinstance(value, bool)
    if need in ("ranks", "gpus", "nodes"):
        return isinstance(value, int) and 0 <= value <= MAX_RANKS
    return isinstance(value, int | float) and 0 <= value <= 1e6
