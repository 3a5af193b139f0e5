"""The benchmarks' arithmetic, and one cheap row through the real task. Nothing here judges time."""

import json
import shutil
import sys

import pytest

from benchmarks import running
from benchmarks.figures import Figure, Target, interleaved
from benchmarks.lab import Lab
from benchmarks.report import Conditions, Report
from benchmarks.rows import ROWS, Row, scale
from tasks import bench
from tests.support.workspace import REPOSITORY, Kiln
from torchkiln.errors import Failed
from torchkiln.run.run import Run
from torchkiln.run.services import Services


@pytest.mark.parametrize(
    ("kind", "limit", "ours", "baseline", "ratio", "reached"),
    [
        ("times less", 3, [9, 10, 500], [40, 41, 1], 4, True),
        ("times less", 3, [40], [10], 0.25, False),
        ("times more", 1.3, [1500], [1000], 1.5, True),
        ("times more", 1.3, [1000], [2000], 0.5, False),
        ("grows by", 10, [9], [1], 9, True),
        ("grows by", 10, [100], [1], 100, False),
        ("under", 2, [1.5], [], None, True),
        ("under", 2, [2], [], None, False),
    ],
)
def test_ratios_are_the_right_way_round(kind, limit, ours, baseline, ratio, reached):
    figure = Figure("work", "s", ours, Target(kind, limit), "other", baseline)

    assert (figure.ratio, figure.reached) == (ratio, reached)


def test_sides_take_turns_and_keep_their_own_results():
    order = []

    def side(name):
        return lambda repeat: order.append(name) or f"{name}{repeat}"

    assert interleaved(3, side("a"), side("b")) == [["a0", "a1", "a2"], ["b0", "b1", "b2"]]
    assert "".join(order) == "abbaab"


def test_the_table_shows_spread_ratio_and_a_missed_target():
    figure = Figure("Build", "s", [10, 12, 20], Target("times less", 3), "pip", [24, 24, 24])

    lines = Report(Conditions.now(), {"package": [figure]}, {}).as_markdown().splitlines()

    assert lines[2] == (
        "| `package` | Build | 12 s (10 to 20) | pip: 24 s | 3 | 2 | 3 times less | **no** |"
    )


def test_peak_memory_is_the_commands_own(tmp_path):
    with Lab.open(Run(Services(tmp_path))) as lab:
        idle, busy = (
            lab.observe([sys.executable, "-S", "-c", f"b'x' * {size}"], tmp_path).peak_mb
            for size in (1, 100_000_000)
        )

    assert idle < 30 < 100 < busy < 130


def test_a_cheap_row_runs_and_a_broken_one_does_not_stop_it(tmp_path, monkeypatch):
    def broken(lab, repeats):
        folders.append(lab.folder)
        raise Failed("It broke.")

    folders = []
    monkeypatch.setattr(scale, "IMAGES", (2, 4))
    monkeypatch.setitem(ROWS, "unchanged", Row(broken, 1))

    running.run_benchmarks(run := Run(Services(tmp_path)), ["images", "unchanged"], "1")

    written = json.loads((tmp_path / "build/bench.json").read_text())
    time, *_, memory = written["figures"]
    assert time["ratio"] == time["ours"][0] / time["baseline"][0]
    assert (time["target"]["limit"], memory["unit"]) == (2, "MB")
    assert (written["failures"], list(run.failures)) == ({"unchanged": "It broke."}, ["unchanged"])
    assert "`render` on 4 images" in (tmp_path / "build/bench.md").read_text()
    assert not folders[0].exists()


def test_an_interrupted_run_keeps_the_rows_it_finished(tmp_path, monkeypatch):
    def interrupted(lab, repeats):
        raise KeyboardInterrupt

    monkeypatch.setitem(ROWS, "unchanged", Row(lambda *_: [Figure("Finished", "s", [1])], 1))
    monkeypatch.setitem(ROWS, "package", Row(interrupted, 1))

    with pytest.raises(KeyboardInterrupt):
        running.run_benchmarks(Run(Services(tmp_path)), [], None)

    assert "| Finished |" in (tmp_path / "build/bench.md").read_text()


@pytest.mark.parametrize(
    ("flag", "message"), [("--only=speed", "no row 'speed'"), ("--repeats=0", "from 1 to")]
)
def test_bad_flags_are_refused(tmp_path, flag, message):
    (tmp_path / "images").mkdir()
    for name in ("tasks.py", "invoke.yaml"):
        shutil.copy(REPOSITORY / name, tmp_path)
    kiln = Kiln(tmp_path, {}, "invoke")

    assert message in kiln("bench", flag, status=2).err


def test_help_and_manual_name_every_row():
    page = (REPOSITORY / "docs/reference/performance.md").read_text()

    assert [row for row in ROWS if f"| `{row}` |" not in page] == []
    assert [row for row in ROWS if row not in bench.help["only"]] == []
