"""Faults of the launch, each seeded in a real `docker run` of the shipped image."""

import json

import pytest

SHARED_MEMORY = "--shm-size=16g"
UNKNOWN_USER = "--user=54321"


@pytest.fixture(scope="module")
def in_image(docker, nlp_image):
    """The standard output of a command that may fail, and its exit status."""

    def run(command, *options):
        flags = ["--rm", "--network=none", "--hostname=localhost", SHARED_MEMORY, UNKNOWN_USER]
        script = f"timeout --kill-after=5 300 {command}; echo $?"
        *lines, status = docker("run", *flags, *options, nlp_image, "sh", "-c", script).splitlines()
        return "\n".join(lines), int(status)

    return run


@pytest.fixture(scope="module")
def alarms(in_image):
    """The doctor's warnings and failures, by name."""

    def run(*options):
        output, status = in_image("recipes doctor --json", *options)
        findings = json.loads(output)["findings"]
        assert status == any(finding["status"] == "failed" for finding in findings)
        return {one["name"]: one for one in findings if one["status"] in ("warning", "failed")}

    return run


def verdicts(found):
    return {name: (finding["status"], finding["fault"]) for name, finding in found.items()}


@pytest.fixture
def decoy_home(tmp_path):
    packages = tmp_path / ".local/lib/python3.11/site-packages"
    packages.mkdir(parents=True)
    (packages / "transformers.py").write_text("")
    tmp_path.chmod(0o777)
    return f"--volume={tmp_path}:/home/ada", "--env=HOME=/home/ada"


def test_a_good_launch_is_healthy_as_any_uid_on_a_read_only_root(alarms, decoy_home):
    options = ["--read-only", "--tmpfs=/tmp:exec,mode=1777", "--ulimit=memlock=8388608"]

    assert alarms(*options, *decoy_home) == {}


def test_16_an_interface_that_the_host_lacks(alarms, in_image):
    variable = "--env=GLOO_SOCKET_IFNAME=ens5"

    found = alarms(variable)
    output, status = in_image("recipes run nccl", variable)

    assert verdicts(found)["interfaces"] == ("failed", "launch")
    assert "GLOO_SOCKET_IFNAME names ens5" in found["interfaces"]["cause"]
    assert status == 1
    assert "cause: gloo was told to use the interface ens5" in output


def test_17_small_shared_memory(alarms, in_image):
    found = alarms("--shm-size=8m")
    output, status = in_image("recipes run data-loading", "--shm-size=8m")

    assert verdicts(found)["shared-memory"] == ("failed", "launch")
    assert found["shared-memory"]["figures"]["total_mib"] == 8
    assert status == 1
    assert "8 MiB of /dev/shm" in output
    assert "cause: /dev/shm is too small" in output


def test_18_low_memlock(alarms):
    found = alarms("--ulimit=memlock=65536", "--cap-add=IPC_LOCK")

    assert verdicts(found) == {"memlock": ("warning", "launch")}
    assert found["memlock"]["figures"] == {"limit_kib": 64}


@pytest.mark.full
def test_19_a_uid_with_no_name(alarms):
    assert verdicts(alarms("--env=USERNAME="))["user"] == ("failed", "image")


def test_20_a_cache_in_a_folder_of_roots(alarms):
    found = alarms("--env=TRITON_CACHE_DIR=/opt/triton")

    assert verdicts(found)["caches"] == ("failed", "image")
    assert found["caches"]["message"] == "/opt/triton cannot be written: Permission denied"
    assert "TRITON_CACHE_DIR" in found["caches"]["fix"]


def test_21_a_read_only_root(alarms, in_image):
    found = alarms("--read-only")
    output, _ = in_image("recipes run nccl 2>&1", "--read-only")

    assert verdicts(found)["scratch"] == verdicts(found)["caches"] == ("failed", "launch")
    assert "The root is read-only" in found["scratch"]["cause"]
    assert output.startswith("recipes: no temporary folder can be written")


def test_21_scratch_mounted_noexec(alarms):
    found = alarms("--read-only", "--tmpfs=/tmp:mode=1777")

    assert verdicts(found)["scratch"] == ("failed", "launch")
    assert found["scratch"]["message"] == "/tmp is mounted noexec"


def test_22_a_home_that_shadows_a_package(alarms, decoy_home):
    found = alarms(*decoy_home, "--env=PYTHONNOUSERSITE=")

    assert verdicts(found)["shadowed-packages"] == ("failed", "launch")
    assert "transformers loads from /home/ada/.local/" in found["shadowed-packages"]["message"]


@pytest.mark.full
def test_a_host_name_that_does_not_resolve(alarms):
    assert verdicts(alarms("--hostname=nowhere"))["host-name"] == ("failed", "launch")


def test_an_environment_that_worked_only_on_the_builder(alarms):
    variables = [
        "https_proxy=http://127.0.0.1:3128",
        "SSL_CERT_FILE=/builder/ca.pem",
        *("LC_ALL=C", "PYTHONUTF8=0"),
        "CUDA_LAUNCH_BLOCKING=1",
    ]

    found = alarms(*(f"--env={variable}" for variable in variables))

    assert {name: finding["status"] for name, finding in found.items()} == {
        "proxy": "failed",
        "named-paths": "failed",
        "locale": "failed",
        "slow-settings": "warning",
    }
    assert "SSL_CERT_FILE names /builder/ca.pem" in found["named-paths"]["message"]


@pytest.fixture(scope="module")
def started_badly(docker, nlp_image):
    """A running job, in an image whose entrypoint switches to a venv and does not `exec`."""
    plant = """
        python -m venv --system-site-packages --without-pip /opt/venv
        mkdir /opt/venv/lib/python3.11/site-packages/ours-1.0.dist-info
        printf '#!/bin/bash\\nexport PATH=/opt/venv/bin:$PATH\\n"$@"\\n' > /start.sh
        mkdir -p /usr/local/cuda/compat
        touch /usr/local/cuda/compat/.535.161.07.localhost.checked /usr/lib/libcuda.so.1
        exec bash /start.sh python -c 'import time; open("/tmp/ready", "w"); time.sleep(600)'
    """
    flags = ["--rm", "--detach", "--network=none", "--hostname=localhost", SHARED_MEMORY]
    container = docker("run", *flags, nlp_image, "sh", "-ec", plant).strip()
    wait = "until [ -e /tmp/ready ]; do sleep 0.2; done"
    docker("exec", container, "timeout", "120", "sh", "-c", wait)
    yield container
    docker("kill", container)


def alarms_in(output):
    return {one["name"]: one for one in json.loads(output)["findings"] if one["fault"]}


def test_beside_a_running_job_the_doctor_sees_how_it_was_started(docker, started_badly):
    found = alarms_in(docker("exec", started_badly, "recipes", "doctor", "--json", check=False))

    assert verdicts(found) == {
        "same-python": ("warning", "image"),
        "sigterm": ("failed", "image"),
        "driver-libraries": ("failed", "image"),
        "compat-marker": ("warning", "image"),
    }
    assert "the running job runs /opt/venv/bin/python" in found["same-python"]["message"]
    assert found["sigterm"]["message"].startswith("PID 1, /start.sh, waits")


@pytest.mark.parametrize("start", ["exec", ""])
def test_through_the_entrypoint_the_doctor_stands_in_for_the_job(
    docker, nlp_image, tmp_path, start
):
    venv = "python -m venv --system-site-packages --without-pip /tmp/venv; PATH=/tmp/venv/bin:$PATH"
    own_package = "mkdir /tmp/venv/lib/python3.11/site-packages/ours-1.0.dist-info"
    script = tmp_path / "start.sh"
    script.write_text(f'#!/bin/sh\n{venv}\n{"" if start else own_package}\n{start} "$@"\n')
    script.chmod(0o755)
    flags = ["--rm", "--init", "--network=none", "--hostname=localhost", SHARED_MEMORY]
    entrypoint = [f"--volume={script}:/start.sh", "--entrypoint=/start.sh", nlp_image]
    doctor = ["timeout", "300", "recipes", "doctor", "--json"]

    found = alarms_in(docker("run", *flags, *entrypoint, *doctor, check=False))

    assert list(found) == ([] if start else ["same-python", "sigterm"])
    if not start:
        assert "torchrun runs /usr/bin/python3" in found["same-python"]["message"]
        assert "only one of them has ours-1.0" in found["same-python"]["message"]
