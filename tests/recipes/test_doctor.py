"""`recipes doctor` on this machine, with a torch or a driver that misbehaves."""

import json
import os
import socket
import subprocess

import pytest

DRIVER = "int cuDriverGetVersion(int *version) { *version = 12020; return 0; }"


@pytest.fixture(autouse=True)
def no_proxy_of_this_machine(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def findings(done):
    return {finding["name"]: finding for finding in json.loads(done.stdout)["findings"]}


@pytest.mark.parametrize(
    ("source", "seconds", "words"),
    [
        ("raise ImportError('libcudart.so.13: cannot open')", 60, "ImportError: libcudart.so.13"),
        ("import ctypes; ctypes.string_at(0)", 60, "it was killed by SIGSEGV at"),
        ("import time; time.sleep(600)", 1, "it hung for 1 s"),
        ("import os; os._exit(0)", 60, "importing it ended the process"),
    ],
    ids=["raises", "crashes", "hangs", "leaves"],
)
def test_the_rest_is_examined_when_torch_does_not_import(cli, tmp_path, source, seconds, words):
    (tmp_path / "torch.py").write_text(source)

    done = cli("doctor", "--json", "--seconds", seconds, env={"PYTHONPATH": tmp_path})

    found = findings(done)
    assert (done.returncode, done.stderr) == (1, "")
    assert words in found["torch"]["message"]
    assert found["torch"]["cause"] == "torch comes from PYTHONPATH, not from the image."
    assert f"{tmp_path}/torch.py" in found["shadowed-packages"]["message"]
    assert found["shared-memory"]["figures"]["total_mib"] > 0


def test_each_proxy_is_tried_and_its_login_is_not_shown(cli, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError")
    with socket.create_server(("127.0.0.1", 0)) as alive, socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        answers, refuses = (f"127.0.0.1:{each.getsockname()[1]}" for each in (alive, dead))
        env = {"http_proxy": answers, "HTTPS_PROXY": f"http://ada:s3/c@ret@{refuses}/"}

        done = cli("doctor", "--json", env=env | {"PYTHONPATH": tmp_path})

    message = findings(done)["proxy"]["message"]
    assert message == f"HTTPS_PROXY={refuses} does not answer: Connection refused"
    assert "s3/c" not in done.stdout


def test_the_driver_and_the_plugin_are_really_loaded(cli, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError")
    plugin = "int nobody_has_this(void); int start(void) { return nobody_has_this(); }"
    for name, source in {"libcuda.so.1": DRIVER, "libnccl-net-ours.so": plugin}.items():
        command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / name]
        subprocess.run(command, input=source, text=True, check=True, timeout=120)
    env = {"PYTHONPATH": tmp_path, "LD_LIBRARY_PATH": tmp_path, "CUDA_VERSION": "13.0.2.006"}

    found = findings(cli("doctor", "--json", env=env | {"NCCL_NET_PLUGIN": "ours"}))

    assert found["driver"]["status"] == "failed"
    assert f"{tmp_path}/libcuda.so.1 supports CUDA 12.2" in found["driver"]["message"]
    assert "undefined symbol: nobody_has_this" in found["nccl-plugin"]["message"]
