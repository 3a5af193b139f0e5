"""The runner blames what misbehaves, carries on, and leaves nothing behind."""

import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from recipes.ranks.node_group import NodeGroup
from recipes.suite import catalog
from recipes.suite.declaration import Needs
from recipes.suite.plan import Placement, RankSet
from recipes.suite.supervisor import supervise

HERE = Path(__file__).parent
UNRULY = HERE / "workspaces" / "unruly"
OUR_SUM = """
from kiln_recipes import recipe

@recipe()
def our_sum(trial):
    return str(sum(trial.world.gather(trial.world.rank)))
"""
BLAME = {
    "crashes": "rank 1 was killed by SIGSEGV, in string_at",
    "hangs": "rank 1 did not finish within 2 s, in hangs at",
    "leaves-quietly": "exited with status 0",
    "raises-on-one-rank": "rank 1 raised KeyError at",
    "uses-a-broken-library": "undefined symbol",
    "unfinished": "unfinished.py:2: '(' was never closed",
    "explodes": "ZeroDivisionError at",
}


@pytest.fixture(scope="module")
def run(cli, tmp_path_factory):
    recipes, libraries = tmp_path_factory.mktemp("recipes"), tmp_path_factory.mktemp("libraries")
    (recipes / "unfinished.py").write_text("import os\nprint(\n")
    (recipes / "on_import.py").write_text("1 / 0\n@recipe()\ndef explodes(trial): ...\n")
    (libraries / "broken_library.py").write_text("raise ImportError('undefined symbol')")
    env = {
        "KILN_RECIPES_PATH": f"{UNRULY}:{recipes}",
        "PYTHONPATH": libraries,
        "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": 1,
    }
    return cli.certify(*BLAME, "declines", "behaves", env=env)


@pytest.mark.parametrize(("name", "cause"), BLAME.items())
def test_misbehaviour_is_blamed(run, name, cause):
    assert run.checks[name]["status"] == "failed"
    assert cause in run.checks[name]["message"]


def test_later_recipes_still_run(run):
    behaves = run.checks["behaves"]

    assert (behaves["status"], behaves["message"]) == ("passed", "all is wéll")
    assert behaves["figures"] == {"total_gb_s": 2.0, "tf32_override": "0"}
    assert behaves["series"] == {"loss": [1.0, None, None]}
    assert (run.checks["declines"]["status"], run.checks["declines"]["ranks"]) == ("not-run", 0)
    assert (run.returncode, run.results["partial"]) == (1, True)


def test_a_recipe_cannot_write_on_standard_output(run):
    assert run.stdout.count("TORCHKILN-RESULTS-BEGIN") == 1
    assert run.stdout.splitlines()[-2].isascii()


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_runner(cli, tmp_path, stop):
    env = {"KILN_RECIPES_PATH": UNRULY, "PID_FOLDER": tmp_path}
    with cli.start("run", "waits-with-a-child", env=env) as runner:
        cli.wait_until(lambda: len(list(tmp_path.glob("[0-9]*"))) == 5)
        runner.send_signal(stop)
        _, stderr = runner.communicate(timeout=60)

    assert runner.returncode == (-stop if stop == signal.SIGKILL else 128 + stop)
    assert "Traceback" not in stderr
    cli.wait_until(lambda: not any(alive(pid.name) for pid in tmp_path.glob("[0-9]*")))


def alive(pid):
    try:
        return ") Z " not in Path("/proc", pid, "stat").read_text()
    except OSError:
        return False


def test_broken_torch_is_a_result_and_listing_still_works(cli, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudart.so.13: cannot open')")
    env = {"PYTHONPATH": tmp_path}

    done, listing = cli.certify("fsdp", env=env), cli("list", "--json", env=env)

    assert done.returncode == 1
    assert "libcudart.so.13: cannot open" in done.checks["fsdp"]["message"]
    assert "fsdp" in [recipe["name"] for recipe in json.loads(listing.stdout)]


def test_ranks_that_cannot_meet_fail_every_recipe(cli):
    done = cli.certify("fsdp", "nccl", env={"GLOO_SOCKET_IFNAME": "absent0"})

    assert set(done.checks) == {"fsdp", "nccl"}
    for check in done.checks.values():
        assert check["status"] == "failed"
        assert "the ranks did not start" in check["message"]
        assert "absent0" in check["message"]


def test_a_cache_that_cannot_be_made_is_named(cli):
    done = cli.certify("fsdp", env={"TORCHINDUCTOR_CACHE_DIR": f"{__file__}/cache"})

    assert done.checks["fsdp"]["status"] == "failed"
    assert f"{__file__}/cache" in done.checks["fsdp"]["message"]


@pytest.mark.ranks
@pytest.mark.parametrize(("asked", "threads"), [("2", 2), ("64", 3)])
def test_sets_run_side_by_side_and_a_crash_stays_in_its_own(monkeypatch, tmp_path, asked, threads):
    monkeypatch.setenv("KILN_RECIPES_PATH", str(UNRULY))
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    needs = Needs(env={"KILN_RECIPES_PATH": str(UNRULY), "MEETING": str(tmp_path / "arrived")})

    def set_of(*names):
        recipes = [replace(recipe, needs=needs) for recipe in catalog.select(names)]
        return RankSet([Placement(recipe, "cpu", 2) for recipe in recipes], threads=3)

    sets = [set_of("waits-for-another"), set_of("crashes"), set_of("arrives")]
    verdicts = {
        each.placement.recipe.name: each.verdict for each in supervise(sets, 2, NodeGroup())
    }

    assert BLAME["crashes"] in verdicts["crashes"].message
    assert verdicts["arrives"].status == "passed"
    assert verdicts["waits-for-another"].message == f"on {threads} threads"


def test_gpu_ranks_start_afresh_and_say_that_they_have_no_gpu():
    on_a_gpu = RankSet([Placement(*catalog.select(["nccl"]), "cuda", 1)])

    ((_, verdict, _),) = supervise([on_a_gpu], 1, NodeGroup())

    assert verdict.status == "failed"
    assert "local rank 0 has no GPU" in verdict.message


def test_installed_package_finds_a_workspace_recipe(tmp_path):
    package = shutil.copytree(HERE.parents[1] / "recipes", tmp_path / "site" / "kiln_recipes")
    (package / "workspace").mkdir()
    for name in ("our_sum", "other"):
        (package / "workspace" / f"{name}.py").write_text(OUR_SUM)
    only = ["--only=our-sum", "--only=other"]

    subprocess.run(
        [sys.executable, "-m", "kiln_recipes", "certify", "--out=.", *only],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(package.parent)},
        timeout=300,
    )

    checks = json.loads((tmp_path / "recipes.json").read_text())["checks"]
    assert {check["name"]: check["message"] for check in checks} == {
        "our-sum": "1",
        "other": "other.py must hold one recipe, named other. Rename it, or split the file.",
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "fspd"], "no recipe named 'fspd'. Did you mean fsdp?"),
        (["run", "fsdp", "--ranks", "0"], "cannot start 0 ranks"),
        (["run", "fsdp", "--device", "cuda"], "torch sees no GPU"),
        (["certify", "--out", __file__], "Choose another --out"),
    ],
)
def test_bad_input_is_refused(cli, arguments, message):
    done = cli(*arguments)

    assert done.returncode == 2
    assert message in done.stderr
    assert "Traceback" not in done.stderr
