"""The doctor's probes load a driver, start CUDA and run a kernel."""

import json

import pytest

pytestmark = pytest.mark.cuda


def findings(machine, status, **env):
    done = machine("doctor", "--json", "--seconds=300", env=env)
    assert done.returncode == status, done.stdout + done.stderr
    return {finding["name"]: finding for finding in json.loads(done.stdout)["findings"]}


@pytest.mark.parametrize(
    ("gpus", "model", "capability"),
    [
        (1, "T4", "7.5"),
        (4, "H100", "9.0"),
        pytest.param(2, "H100", "9.0", marks=pytest.mark.full),
    ],
)
def test_a_healthy_machine_has_a_driver_that_fits_and_kernels(simulate, gpus, model, capability):
    found = findings(simulate(gpus, model), status=0)

    driver, kernels = found["driver"], found["kernels"]
    assert (driver["status"], driver["figures"]["fit"]) == ("passed", "native")
    assert (kernels["status"], kernels["figures"]["capability"]) == ("passed", capability)
    assert kernels["message"].endswith("a kernel ran")


def test_cuda_that_does_not_start_is_the_launchs_fault(simulate):
    driver = findings(simulate(2), status=1, SIMULATED_START_ERROR=802)["driver"]

    assert (driver["status"], driver["fault"]) == ("failed", "launch")
    assert "system not yet initialized" in driver["message"]
    assert "nvidia-fabricmanager" in driver["fix"]


@pytest.mark.full
def test_a_gpu_that_another_job_holds_is_the_launchs_fault(simulate):
    kernels = findings(simulate(1), status=1, SIMULATED_TAKEN=0)["kernels"]

    assert (kernels["status"], kernels["fault"]) == ("failed", "launch")
    assert "busy or unavailable" in kernels["message"]


@pytest.mark.full
def test_hidden_gpus_are_a_warning(simulate):
    driver = findings(simulate(2), status=0, CUDA_VISIBLE_DEVICES="")["driver"]

    assert (driver["status"], driver["cause"]) == (
        "warning",
        "CUDA_VISIBLE_DEVICES hides every GPU.",
    )
