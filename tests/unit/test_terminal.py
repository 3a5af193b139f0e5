"""Output with and without a terminal."""

import os
import pty
import queue
import re
import subprocess
import sys
from contextlib import suppress

import pytest

from torchkiln import terminal


@pytest.mark.parametrize(
    ("value", "text"), [(17190.4, "17,190"), (1.5e6, "1,500,000"), (0.078724, "0.07872")]
)
def test_a_speed_is_shown_without_an_exponent(value, text):
    assert terminal.number(value) == text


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
