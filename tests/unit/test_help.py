"""What a newcomer meets first: help, completion, and output with and without a terminal."""

import os
import pty
import queue
import re
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.support.workspace import PROGRAMS, REPOSITORY
from torchkiln import terminal
from torchkiln.tasks import GROUPS, namespace


def test_every_task_and_every_flag_is_described():
    for name, task in namespace.tasks.items():
        assert task.__doc__, name
        described = {flag.replace("-", "_") for flag, text in task.help.items() if text}
        assert described == set(task.argspec(task.body).parameters), name


def test_each_task_is_in_the_file_of_its_name_and_in_one_group_of_the_help(kiln):
    files = (REPOSITORY / "torchkiln/tasks").glob("*.py")
    declared = {file.stem for file in files if "\n@kiln_task(" in file.read_text()}
    assert sorted(name for names in GROUPS.values() for name in names) == sorted(declared)
    shown = kiln("--help").out
    for title, names in GROUPS.items():
        group = re.search(rf"{title}:\n((?:  .*\n)+)", shown)[1]
        assert re.findall(r"(?m)^  (\w+)", group) == names


@pytest.mark.parametrize("program", ["torchkiln", "invoke"])
@pytest.mark.parametrize("words", ["diff", "diff one", "verify", "revoke", "launch", "push"])
def test_help_works_after_a_task(kiln, program, words):
    kiln("init")
    kiln.program = program
    finished = kiln(*words.split(), "--help")
    assert finished.out.splitlines()[1:] == kiln("--help", words.split()[0]).out.splitlines()[1:]
    assert (finished.err, "Print JSON" in finished.out) == ("", words != "launch")


@pytest.mark.parametrize(("words", "unbuffered"), [("--help", ""), ("push --help", "1")])
def test_help_into_a_closed_pipe_says_nothing(kiln, words, unbuffered):
    with kiln.start(*words.split(), PYTHONUNBUFFERED=unbuffered) as process:
        process.stdout.close()
        assert process.stderr.read() == ""


@pytest.mark.parametrize(
    ("value", "text"), [(17190.4, "17,190"), (1.5e6, "1,500,000"), (0.078724, "0.07872")]
)
def test_a_speed_is_shown_without_an_exponent(value, text):
    assert terminal.number(value) == text


def test_listing_the_tasks_imports_none_of_their_work(kiln):
    def imported(*arguments):
        return set(re.findall(r"\| +(\S+)", kiln(*arguments, PYTHONPROFILEIMPORTTIME="1").err))

    assert not imported("--list") & {"docker", "pydantic"}
    assert "pydantic" in imported("schema")


CALLS = {
    "by keyword": "@task\ndef mine(c): render(c, image=['one'])",
    "by position": "@task\ndef mine(c): render(c, ['one'])",
    "with one name": "@task\ndef mine(c): render(c, image='one', jobs=2)",
    "in pre": "@task(pre=[call(render, image=['one'])])\ndef mine(c): pass",
}


@pytest.mark.parametrize("source", CALLS.values(), ids=CALLS)
def test_a_task_of_the_workspace_calls_ours_on_the_images_that_it_names(kiln, source):
    kiln.spec("base: cpu", "one"), kiln.spec("base: cpu", "two")
    kiln("init")
    with (kiln.root / "tasks.py").open("a") as file:
        file.write(f"from invoke import call, task\nrender = namespace['render']\n{source}\n")
        file.write("namespace.add_task(mine)\n")
    kiln.program = "invoke"
    one, two = (f"build/{name}/default/Dockerfile" for name in ("one", "two"))
    assert kiln("mine").out.split() == [one]
    assert kiln("mine", "render", "--image", "two").out.split() == [one, two]


def test_a_call_that_names_no_image_takes_those_of_the_chain(kiln):
    kiln.spec("base: cpu", "one"), kiln.spec("base: cpu", "two")
    kiln("init")
    own = "from invoke import task\n@task(pre=[namespace['render']])\ndef mine(c): print('mine')\n"
    with (kiln.root / "tasks.py").open("a") as file:
        file.write(f"{own}namespace.add_task(mine)\n")
    kiln.program = "invoke"
    shown = kiln("mine", "status", "--image", "two").out.split()
    assert shown[:2] == ["build/two/default/Dockerfile", "mine"]


@pytest.mark.parametrize("program", ["torchkiln", "invoke"])
def test_hints_name_the_command_that_was_typed(kiln, program):
    kiln("init")
    kiln.program = program
    assert f"Next: {program} build" in kiln("init").out
    refusal = kiln("matrix", "--skip-unlocked", status=2).err
    assert re.findall(r"`(\w+) lock", refusal) == [program] * 2  # a warning and an error


@pytest.mark.parametrize("program", ["torchkiln", "invoke"])
def test_bash_completes_tasks_and_their_flags(kiln, program):
    kiln("init")
    script = f"""
        source <({program} --print-completion-script bash)
        function=$(complete -p {program} | grep -oP '(?<=-F )\\S+')
        COMP_WORDS=({program} bui); $function {program} bui; echo "${{COMPREPLY[@]}}"
        COMP_WORDS=({program} lock build --jo); $function {program} --jo; echo "${{COMPREPLY[@]}}"
    """
    env = os.environ | {"PATH": f"{PROGRAMS}:{os.environ['PATH']}"}
    output = subprocess.check_output(["bash", "-c", script], cwd=kiln.root, env=env, timeout=120)
    assert output.split() == [b"build", b"--jobs"]


SHOW = """
from torchkiln import terminal
with terminal.progress("One") as one, terminal.progress("Two") as two:
    one("a step")
    terminal.say("An error", "red")
terminal.show_table("Checks", ["Result"], [["passed"]])
"""
COLOUR = re.compile(r"\x1b\[(\d+;)*(3\d|9\d)[;m]")


def shown(*, on_terminal, **variables):
    ours, theirs = pty.openpty() if on_terminal else os.pipe()
    env = {"PYTHONPATH": os.pathsep.join(sys.path), "TERM": "xterm", "LANG": "C.UTF-8", **variables}
    with subprocess.Popen([sys.executable, "-c", SHOW], stdout=theirs, stderr=theirs, env=env):
        os.close(theirs)
        output = b""
        with suppress(OSError):  # how a terminal says that it is closed
            while chunk := os.read(ours, 4096):
                output += chunk
    os.close(ours)
    assert b"passed" in output
    return output.decode()


def test_output_has_colour_on_a_terminal_alone_and_not_with_no_color():
    assert COLOUR.search(coloured := shown(on_terminal=True))
    assert coloured.count("\x1b[?25l") == coloured.count("\x1b[?25h") == 1  # the cursor is back
    assert not COLOUR.search(shown(on_terminal=True, NO_COLOR="1"))
    assert not {"\x1b", "\r"} & set(shown(on_terminal=False))


def test_a_log_gets_a_line_per_stage_and_signs_of_life_from_a_long_one(capsys, monkeypatch):
    with terminal.progress("Short") as report:
        report("a step")
    assert re.fullmatch(r"Short: done in .* s\n", capsys.readouterr().err)
    monkeypatch.setattr(terminal, "_HEARTBEAT_SECONDS", (0.01,))
    said = queue.SimpleQueue()
    monkeypatch.setattr(terminal, "say", said.put)
    with terminal.progress("Long") as report:
        report("3 of 7")
        while "3 of 7" not in (line := said.get(timeout=60)):
            pass
    assert re.fullmatch(r"Long: 3 of 7 \(\d+ s\)", line)
