"""At the GPU's batch shape, a fault is ten times past its tolerance and health far within it."""

from pathlib import Path

import pytest
import torch

from recipes.models import bert, transformer, wide
from recipes.suite.tolerances import REPLICAS, TRAINING
from tests.support.gpu_shapes import narrowed

HERE = Path(__file__).parent
MARGIN = 10
WORKLOADS = {"language": transformer.LARGE, "wide": wide.LARGE, "topics": bert.BASE}
# Every seeded fault that is caught by comparing a workload's numbers with a tolerance.
FAULTS = """amp-unsynchronised apex-wrong-adam bert-unsynchronised bf16-wrong
    causal-lm-unsynchronised checkpoint-losing-moments compile-miscompiling ddp-summing
    ddp-unsynchronised expert-parallel-misdelivering fairscale-silent fp16-wrong
    fsdp-tensor-parallel-unreduced fsdp-unreduced fsdp1-whole pipeline-parallel-averaging
    zero-silent"""
HEALTHY = """amp bert bf16 causal-lm checkpoint ddp expert-parallel fp16 fsdp fsdp1 fsdp2 hybrid
    pipeline-parallel tensor-parallel zero"""


def gradients_by_rank(workload, ranks):
    torch.manual_seed(0)
    model, batch = workload.model(), workload.batch(0, ranks)
    for rank in range(ranks):
        loss = model({name: rows.chunk(ranks)[rank] for name, rows in batch.items()}).loss.sum()
        yield torch.cat([one.flatten() for one in torch.autograd.grad(loss, model.parameters())])


@pytest.mark.parametrize("ranks", [2, 8, pytest.param(64, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", WORKLOADS)
def test_the_first_step_shows_ranks_that_keep_their_gradients(name, ranks):
    own = torch.stack(list(gradients_by_rank(narrowed(WORKLOADS[name]), ranks)))
    # Under `hybrid`, the exchange may also fail between two groups and work within each.
    halves = own.unflatten(0, (2, -1)).mean(1)

    for apart in (own, halves):
        reported, right = apart.square().sum(1).mean().sqrt(), own.mean(0).norm()
        assert reported / right - 1 > MARGIN * TRAINING["fp32"].gradient_norm.limit
        # Adam's first step, in learning rates.
        moves = apart / (apart.abs() + 1e-8)
        assert (moves - moves[0]).abs().max() > MARGIN * REPLICAS.limit


def at_gpu_shape(cli, folder, names, margin):
    source = f"from tests.support.gpu_shapes import install\ninstall({margin})\n"
    (folder / "sitecustomize.py").write_text(source)
    env = {
        "PYTHONPATH": f"{folder}:{HERE.parents[1]}",
        "KILN_RECIPES_PATH": HERE / "workspaces" / "faults",
    }
    checks = cli.certify(*names.split(), env=env).checks
    assert sorted(checks) == sorted(names.split())
    return checks.values()


@pytest.mark.parametrize(
    "names", ["ddp-unsynchronised", pytest.param(FAULTS, marks=pytest.mark.full, id="all")]
)
def test_faults_fail_with_ten_times_the_tolerance(cli, tmp_path, names):
    checks = at_gpu_shape(cli, tmp_path, names, MARGIN)

    assert [check for check in checks if "is off by" not in check["message"]] == []


@pytest.mark.full
def test_healthy_runs_pass_with_a_tenth_of_the_tolerance(cli, tmp_path):
    checks = at_gpu_shape(cli, tmp_path, HEALTHY, 1 / MARGIN)

    assert [check for check in checks if check["status"] != "passed"] == []
