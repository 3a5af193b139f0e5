"""The three recipes that levels require fail in an interpreter whose torch is sabotaged."""

import re
from pathlib import Path

import pytest

SABOTAGE = Path(__file__).parent / "sabotage"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("fsdp", "a rank holds 100% of the parameters bytes, where 50% is expected"),
        ("amp", "under bf16 autocast, matrix products ran in torch.float32"),
        ("nccl", "all_reduce of 4194304 bytes on gloo gave 1 wrong values"),
    ],
)
def test_sabotage_fails_its_own_recipe_and_no_other(cli, name, cause):
    done = cli.certify("fsdp", "amp", "nccl", env=cli.at_start_up(SABOTAGE / f"{name}.py"))

    assert done.returncode == 1
    assert cause in done.checks[name]["message"]
    statuses = {other: check["status"] for other, check in done.checks.items()}
    assert statuses == {"fsdp": "passed", "amp": "passed", "nccl": "passed", name: "failed"}


@pytest.mark.parametrize(
    ("name", "ranks", "always", "only_with_several"),
    [
        ("fsdp", 1, "parameters_per_rank_mib", r"_share$"),
        pytest.param("fsdp", 2, "parameters_per_rank_mib", r"_share$", marks=pytest.mark.quick),
        ("nccl", 1, "backend", r"_gb_per_s$"),
        ("nccl", 2, "backend", r"_gb_per_s$"),
    ],
)
def test_only_several_ranks_claim_sharding_or_bandwidth(
    cli, name, ranks, always, only_with_several
):
    done = cli("run", name, "--ranks", ranks)
    metrics = re.findall(r"^  (\w+): ", done.stdout, re.MULTILINE)

    assert done.returncode == 0, done.stdout
    assert always in metrics
    assert ranks > 1 or not re.search("share|gb_per_s", done.stdout)
    assert any(re.search(only_with_several, metric) for metric in metrics) == (ranks > 1)
