"""A probe: the places where packages compile or write in their own folders when they are used.

Argument: a JSON object with each package's modules.
"""

from __future__ import annotations

import ast
import json
import re
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from torchkiln.inside.probes.installed import files_of

_BUILDER = r"(g?make|cmake|ninja|g\+\+|c\+\+|gcc|nvcc|cargo)"
_MAY_BUILD = re.compile(rf"""["' ]{_BUILDER}["' ]|build_directory|build_ext|build_dir""".encode())
_STARTS_A_PROGRAM = re.compile(r"(subprocess\.\w+|os\.system|Popen|check_call|check_output)")
_COMPILES = re.compile(rf"""\[?f?['"](cd \S+ *(&&|;) *)?{_BUILDER}['" ]|.*\bbuild_ext\b""")
# The functions that write, each with the position of the path among its arguments.
_WRITERS = {
    **dict.fromkeys(["os.makedirs", "os.mkdir", "np.save", "numpy.save", "extractall"], 0),
    **dict.fromkeys(["shutil.copy", "shutil.copyfile", "shutil.copytree", "shutil.move"], 1),
    **dict.fromkeys(["torch.save", "urlretrieve", "download_url_to_file"], 1),
}
_WRITERS_OF_A_PATH = ("mkdir", "touch", "write_bytes", "write_text")
_WRITING_MODE = re.compile(r"'[bt]?[awx][bt+]*'")
# Downloaders and tempfile take the folder that they write in by one of these keywords.
_FOLDERS = ("dir", "download_dir", "download_root", "local_dir", "model_dir", "save_dir")
_MAY_WRITE = re.compile(
    "|".join([*_WRITERS, *_WRITERS_OF_A_PATH, r"open\(", *(f"{key}=" for key in _FOLDERS)]).encode()
)
_ANY_FAILURE = re.compile(r"\b((Base)?Exception|(OS|IO|Environment)Error|None)\b")
# Whoever builds the package runs these, and no job does.
_OF_ITS_BUILD = re.compile(r"(?i).*(setup|_test|conftest)\w*|test_.*|__main__")
Values = dict[str, ast.expr]


def assignments(scope: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    """What a module or a function assigns to its own names."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield from ((ast.unparse(target), node.value) for target in targets)
        elif not isinstance(node, ast.FunctionDef | ast.ClassDef | ast.expr):
            yield from assignments(node)


def calls(
    scope: ast.AST, values: Values, *, may_fail: bool = False
) -> Iterator[tuple[ast.Call, Values, bool]]:
    """Each call that a job may reach, with the values around it and whether it may fail."""
    if isinstance(scope, ast.Module | ast.FunctionDef):
        values = values | dict(assignments(scope))
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.Call):
            yield node, values, may_fail
        if not (is_for_a_script(node) or is_switched_off(node, values)):
            yield from calls(node, values, may_fail=may_fail or survives_failure(node))


def is_for_a_script(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and any(
        isinstance(each, ast.Constant) and each.value == "__main__" for each in ast.walk(node.test)
    )


def is_a_command(file: Path, module: ast.Module) -> bool:
    """Whether a file is a subcommand. Training code imports argparse too, for its options."""
    return file.parent.name in ("cli", "commands") and any(map(imports_a_parser, module.body))


def imports_a_parser(node: ast.AST) -> bool:
    match node:
        case ast.Import(names=[ast.alias(name=name), *_]) | ast.ImportFrom(module=name, level=0):
            return name in ("argparse", "click", "typer")
    return False


def is_switched_off(node: ast.AST, values: Values) -> bool:
    """Whether a statement waits for a constant, such as `DEBUG = False`, to be edited."""
    if not (isinstance(node, ast.If) and isinstance(node.test, ast.Name) and not node.orelse):
        return False
    value = values.get(node.test.id)
    return node.test.id.isupper() and isinstance(value, ast.Constant) and not value.value


def survives_failure(node: ast.AST) -> bool:
    """Whether a statement goes on after the OSError that a read-only folder gives."""
    return isinstance(node, ast.Try) and any(
        _ANY_FAILURE.search(ast.unparse(handler.type or ast.Constant(None)))
        and not isinstance(handler.body[-1], ast.Raise)
        for handler in node.handlers
    )


def spelled_out(node: ast.expr, values: Values) -> str:
    """An expression's text, followed by that of the value of each name in it."""
    names = {ast.unparse(n) for n in ast.walk(node) if isinstance(n, ast.Name | ast.Attribute)}
    others = {name: value for name, value in values.items() if name not in names}
    own = [] if ast.unparse(node) in values else [ast.unparse(node)]
    return " ".join([*own, *(spelled_out(values[n], others) for n in sorted(names & {*values}))])


def is_in_the_package(place: str) -> bool:
    """Whether a path starts from the module's own file, with no way to choose another."""
    return "__file__" in place and not re.search(r"(?i)environ|getenv|te?mp(?!l)|cache|home", place)


def start_of(path: ast.expr, values: Values) -> str:
    """The text of a path's first part, which decides the folder that it is in."""
    text = ast.unparse(path)
    if text in values:
        return start_of(values[text], {name: values[name] for name in values if name != text})
    match path:
        case ast.Attribute(attr="__file__"):
            return "__file__"
        case (
            ast.BinOp(left=first)
            | ast.JoinedStr(values=[ast.FormattedValue(value=first), *_])
            | ast.Call(func=ast.Attribute(attr="joinpath" | "with_name", value=first))
            | ast.Call(args=[first, *_])
            | ast.Call(func=first)
            | ast.Attribute(value=first)
            | ast.Subscript(value=first)
        ):
            return start_of(first, values)
    return text


def builder_of(call: ast.Call, values: Values) -> str | None:
    """What a call runs to compile within its package. None for any other call."""
    places = (each for each in call.keywords if each.arg in ("build_directory", "cwd"))
    given = {each.arg: spelled_out(each.value, values) for each in places}
    if is_in_the_package(given.get("build_directory", "")):
        return "torch's compiler of extensions"
    if not (call.args and _STARTS_A_PROGRAM.fullmatch(ast.unparse(call.func))):
        return None
    command = spelled_out(call.args[0], values)
    if not (found := _COMPILES.match(command)):
        return None
    if is_in_the_package(given.get("cwd") or command):
        return f"`{found[3] or 'build_ext'}`"
    return None


def paths_written(call: ast.Call) -> Iterator[ast.expr]:
    """The expressions that say where a call writes."""
    function, arguments = ast.unparse(call.func), call.args
    name = function.rpartition(".")[2]
    keywords = {each.arg: each.value for each in call.keywords}
    modes = [*arguments[:2], keywords.get("mode")]
    opens = name == "open" and any(m and _WRITING_MODE.fullmatch(ast.unparse(m)) for m in modes)
    if (position := _WRITERS.get(function, _WRITERS.get(name))) is not None:
        yield from arguments[position : position + 1]
    elif opens and arguments and not _WRITING_MODE.fullmatch(ast.unparse(arguments[0])):
        yield arguments[0]
    elif (opens or name in _WRITERS_OF_A_PATH) and isinstance(call.func, ast.Attribute):
        yield call.func.value
    if re.search("download|_url$|Temporary|mk[sd]temp", name):
        yield from (keywords[each] for each in _FOLDERS if each in keywords)


def writes_in_the_package(call: ast.Call, values: Values) -> bool:
    return any(start_of(path, values) == "__file__" for path in paths_written(call))


def is_up_to_date(folder: Path) -> bool:
    """Whether `make` has nothing left to do in a folder, since a step has run it."""
    with suppress(OSError, subprocess.SubprocessError):
        return not subprocess.run(
            ["make", "-q"], cwd=folder, capture_output=True, timeout=30
        ).returncode
    return False


def changes_in(file: Path) -> Iterator[tuple[int, str]]:
    """The lines at which a file changes its own package, each with what it does."""
    with suppress(OSError, SyntaxError, ValueError, RecursionError):
        source = file.read_bytes()
        if not (b"__file__" in source and (_MAY_BUILD.search(source) or _MAY_WRITE.search(source))):
            return
        module = ast.parse(source)
        # Maintainers keep scripts in their packages, which generate its tables and its docs.
        is_a_script = any(map(is_for_a_script, module.body)) or is_a_command(file, module)
        for call, values, may_fail in calls(module, {}):
            if builder := builder_of(call, values):
                if not (builder == "`make`" and is_up_to_date(file.parent)):
                    yield call.lineno, f"runs {builder}"
            elif not (is_a_script or may_fail) and writes_in_the_package(call, values):
                yield call.lineno, "writes"


def main(arguments: list[str]) -> object:
    warnings.simplefilter("ignore")
    return [
        {"package": package, "file": str(file), "line": line, "action": action}
        for package, modules in json.loads(arguments[0]).items()
        for _, file in files_of(modules)
        if file.suffix == ".py" and not _OF_ITS_BUILD.fullmatch(file.stem)
        for line, action in changes_in(file)
    ]
