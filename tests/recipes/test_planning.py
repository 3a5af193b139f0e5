"""Declarations, and the decisions that need a GPU only as data."""

from pathlib import Path

import pytest

from recipes import machine
from recipes.machine import Gpu
from recipes.suite import catalog, declaration
from recipes.suite.declaration import Needs, Recipe
from recipes.suite.peaks import share_of_peak
from recipes.suite.plan import SIDE_BY_SIDE, in_rounds, plan

H100, V100 = Gpu("H100", "9.0", 81559), Gpu("V100", "7.0", 32768)
BOTH = ["cpu", "cuda"]


@pytest.mark.parametrize(
    ("needs", "devices", "gpus", "expected"),
    [
        (Needs(), ["cpu"], [], [("cpu", 2)]),
        (Needs(), BOTH, [H100], [("cpu", 2), ("cuda", 1)]),
        (Needs(), ["cuda"], [H100] * 8, [("cuda", 8)]),
        (Needs(ranks=4), BOTH, [H100] * 2, [("cpu", 4), "needs 4 GPUs, and torch sees 2"]),
        (Needs(gpus=1), BOTH, [H100], [("cuda", 1)]),
        (Needs(gpus=1), ["cpu"], [H100], ["needs a GPU, and --device is cpu"]),
        (Needs(libraries=["absent"]), BOTH, [H100], ["absent is not installed"]),
        (
            Needs(capability=8.0),
            BOTH,
            [H100, V100],
            [("cpu", 2), "needs compute capability 8.0, and the V100 has 7.0"],
        ),
    ],
)
def test_placement(needs, devices, gpus, expected):
    placements = plan([Recipe("x", Path(), needs=needs)], devices, gpus, lambda name: False)

    assert [one.skip_reason or (one.device, one.ranks) for one in placements] == expected


@pytest.mark.parametrize(
    ("name", "nodes", "gpus", "expected"),
    [
        ("fsdp", 2, [H100] * 8, [("cpu", 2, 2), ("cuda", 2, 16)]),
        ("hybrid", 3, [H100], [("cpu", 3, 6), "needs 2 GPUs, and torch sees 1"]),
        ("checkpoint", 4, [H100] * 8, [("cpu", 1, 2), ("cuda", 1, 8)]),
        ("data-parallel", 2, [H100] * 8, [("cuda", 1, 8)]),
        ("peer-transfer", 2, [H100], ["needs 2 GPUs, and torch sees 1"]),
        ("transport", 2, [H100], [("cuda", 2, 2)]),
        ("transport", 1, [H100] * 8, ["needs 2 nodes, and has 1"]),
    ],
)
def test_placement_on_several_nodes(name, nodes, gpus, expected):
    placements = plan(catalog.select([name]), BOTH, gpus, lambda name: False, nodes=nodes)

    assert [one.skip_reason or one.launch for one in placements] == expected


@pytest.mark.parametrize(("ranks", "expected"), [(1, "needs 2 ranks, and has 1"), (2, 2)])
def test_data_parallel_with_fewer_ranks_than_gpus(ranks, expected):
    (one,) = plan(catalog.select(["data-parallel"]), ["cuda"], [H100] * 8, bool, ranks)

    assert (one.skip_reason or one.ranks) == expected


def test_one_gpu_runs_the_recipes_that_levels_require():
    placements = plan(catalog.select(["fsdp", "amp", "nccl"]), ["cuda"], [V100], lambda name: False)

    assert [(one.ranks, one.skip_reason) for one in placements] == [(1, None)] * 3


@pytest.mark.parametrize(
    ("decorator", "fault"),
    [
        ("@recipe", "mine.py:1: write @recipe()"),
        ("@recipe(rank=2)", "not rank"),
        ("@recipe(ranks=N)", "ranks=N must be a literal such as 1"),
        ("@recipe(libraries='apex')", "must be a literal such as ['apex']"),
        ("@recipe(ranks=1000)", "ranks=1000 must be a literal"),
        ("@recipe(env={'A': 1})", "must be a literal such as {'NAME': '1'}"),
        ("@other()", "declares no recipe"),
    ],
)
def test_bad_declaration_is_a_fault(tmp_path, decorator, fault):
    (tmp_path / "mine.py").write_text(f"{decorator}\ndef mine(trial): ...\n")

    (recipe,) = declaration.read(tmp_path / "mine.py")

    assert recipe.name == "mine"
    assert fault in recipe.fault


def test_a_workspace_cannot_replace_a_built_in_recipe(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("@recipe()\ndef fsdp(trial): ...\n")
    monkeypatch.setenv("KILN_RECIPES_PATH", str(tmp_path))

    built_in, duplicate = catalog.select(["fsdp", "fsdp-duplicate"])

    assert built_in.path.parent.name == "builtin"
    assert "the name fsdp is taken" in duplicate.fault


@pytest.mark.parametrize(
    ("gpu_name", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA GB200", 2500),
        ("NVIDIA GB300", 2500),
        ("NVIDIA B300 SXM6 AC", 2250),
        ("NVIDIA GH200 480GB", 989),
        ("NVIDIA GH200 144G HBM3e", 989),
        ("NVIDIA H800", 989),
        ("NVIDIA H800 PCIe", 756),
        ("NVIDIA A800-SXM4-80GB", 312),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
    ],
)
def test_peak_is_known_or_not_claimed(gpu_name, peak):
    assert share_of_peak(gpu_name, 100) == (peak and 100 / peak)


@pytest.mark.parametrize(
    ("cores", "gib", "nodes", "at_once", "threads"),
    [
        (1, 64, 1, 1, None),
        (2, 64, 1, 2, 1),
        (96, 3, 1, 1, None),
        (96, 4, 1, 2, 24),
        (96, 64, 1, 4, 12),
        (96, 64, 2, 1, None),
    ],
)
def test_recipes_share_a_machine_only_as_far_as_it_has_room(cores, gib, nodes, at_once, threads):
    placements = plan(catalog.discover(), BOTH, [H100] * 4, lambda name: True, nodes=nodes)
    runnable = [one for one in placements if not one.skip_reason]

    rounds = in_rounds(runnable, cores, gib * 2**30, nodes)

    assert (rounds[-1].at_once, rounds[-1].sets[0].threads) == (at_once, threads)
    placed = [
        (one, each.at_once) for each in rounds for ranks in each.sets for one in ranks.placements
    ]
    assert sorted(runnable.index(one) for one, _ in placed) == list(range(len(runnable)))
    sharing = {(one.recipe.name, one.device) for one, count in placed if count > 1}
    assert sharing == {(name, "cpu") for names in SIDE_BY_SIDE for name in names if at_once > 1}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100000"}, 64),
        ({"cpu.cfs_quota_us": "400000", "cpu.cfs_period_us": "100000"}, 4),
    ],
)
def test_a_pods_quota_counts_and_not_its_nodes_cores(monkeypatch, files, cores):
    monkeypatch.setattr(machine, "cores", lambda: 64)
    monkeypatch.setattr(Path, "read_text", lambda path: files.get(path.name, ""))

    assert machine.spare_cores() == cores
