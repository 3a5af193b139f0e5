"""GPUs that were given and do not start."""

from pathlib import Path

import pytest

from recipes import machine

QUOTE = 'CUDA does not start: "Error 802: system not yet initialized".'


@pytest.fixture(scope="module")
def broken(cli):
    driver = Path(__file__).parent / "sabotage" / "driver.py"
    return cli.at_start_up(driver) | {"KILN_GPUS_PER_NODE": 2}


def test_certify_fails_and_quotes_the_driver(cli, broken):
    done = cli.certify(env=broken)

    failed = done.checks.pop("gpus-start")
    assert (done.returncode, failed["status"]) == (1, "failed")
    assert QUOTE in failed["message"]
    assert {check["status"] for check in done.checks.values()} == {"not-run"}


def test_training_does_not_fall_back_to_the_cpu(cli, broken, tiny, reviews, tmp_path):
    model = tiny / "gpt2.json"

    done = cli("train", "--model", model, "--data", reviews, "--out", tmp_path, env=broken)

    assert done.returncode == 1
    assert QUOTE in done.stderr


def test_the_cpu_can_still_be_asked_for(cli, broken):
    assert cli("run", "nccl", "--device=cpu", env=broken).returncode == 0


@pytest.mark.parametrize(
    ("variables", "files", "has_cuda", "fails"),
    [
        ({"KILN_GPUS_PER_NODE": "1", "CUDA_VISIBLE_DEVICES": ""}, [], False, True),
        ({"KILN_GPUS_PER_NODE": "0"}, ["nvidia0"], True, False),
        ({}, ["nvidia3"], True, True),
        ({}, ["nvidia3"], False, False),
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, [], True, True),
        ({"CUDA_VISIBLE_DEVICES": ""}, ["nvidia0"], True, False),
        ({"CUDA_VISIBLE_DEVICES": "-1"}, ["nvidia0"], True, False),
        ({"NVIDIA_VISIBLE_DEVICES": "GPU-6fb6d3db"}, [], True, True),
        ({"NVIDIA_VISIBLE_DEVICES": "all"}, ["nvidiactl"], True, False),
    ],
)
def test_what_counts_as_given(monkeypatch, tmp_path, variables, files, has_cuda, fails):
    monkeypatch.setattr("os.environ", variables)
    monkeypatch.setattr(machine, "DEVICES", tmp_path)
    for name in files:
        (tmp_path / name).touch()
    versions = {"cuda": "13.0"} if has_cuda else {}

    assert bool(machine.Machine((), versions, "an error").gpu_failure()) == fails
    assert machine.Machine((machine.Gpu("H100", "9.0", 1),), versions).gpu_failure() is None
