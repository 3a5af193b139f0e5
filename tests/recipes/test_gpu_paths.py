"""Decisions that only a GPU job takes, tested without one."""

from unittest.mock import patch

import pytest
import torch

from recipes import NotRun
from recipes.builtin import chunked_loss, transfers
from recipes.models.chunk_kernels import CpuKernels, Kernels
from recipes.models.wide import SMALL
from recipes.ranks.world import World
from recipes.suite.parity import trainer_for


def gpu(number):
    return torch.device("cuda", number)


@pytest.fixture
def eight_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)


def test_a_job_keeps_to_the_gpus_that_it_was_given(eight_gpus):
    last_of_two = World(gpu(1), rank=1, size=2, gpu_count=2)

    assert last_of_two.gpus == last_of_two.alone().gpus == [gpu(0), gpu(1)]
    assert transfers.next_gpu(last_of_two) == gpu(0)
    assert len(World(gpu(0)).gpus) == 8
    with pytest.raises(NotRun, match="the job has 1"):
        transfers.next_gpu(World(gpu(0), gpu_count=1))


def test_data_parallel_drives_only_the_jobs_gpus():
    with (
        patch.object(World, "gpus", [gpu(0), gpu(1)]),
        patch("torch.nn.DataParallel", side_effect=lambda module, gpus: module) as wrapper,
    ):
        trainer_for(SMALL, World(torch.device("cpu")), "data-parallel")

    assert wrapper.call_args.args[1] == [gpu(0), gpu(1)]


def test_one_rank_says_that_it_proved_only_the_communicator(cli):
    done = cli("run", "nccl", "--ranks=1")

    assert done.returncode == 0
    assert "one rank proves only that the gloo communicator starts" in done.stdout
    assert "exact" not in done.stdout


@pytest.mark.parametrize(
    ("kernels", "size"), [(CpuKernels(), chunked_loss.ON_CPU), (Kernels(), chunked_loss.ON_GPU)]
)
def test_the_chunked_loss_is_checked_over_two_chunks(kernels, size):
    tokens, vocabulary = size

    assert 1 < tokens * 7 / 8 / kernels.rows(vocabulary) < 2
