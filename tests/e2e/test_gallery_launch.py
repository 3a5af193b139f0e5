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
