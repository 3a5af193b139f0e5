"""--jobs, in real builds. Steps meet at a server of the test's, so nothing depends on time."""

import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from tests.support.servers import serving_http


@pytest.fixture
def meeting():
    """A step that returns only once two builds are in it at the same time."""
    barrier = threading.Barrier(2, timeout=120)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            barrier.wait()
            self.send_response(200)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with serving_http(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as address:
        port = address.rpartition(":")[2]
        yield rf"exec 3<>/dev/tcp/127.0.0.1/{port}; printf 'GET / HTTP/1.0\r\n\r\n' >&3; read -r _ status _ <&3; [ $status = 200 ]"


def spec(start, command):
    return f"{start}\ncertify: cpu\nsteps:\n  - run: |\n      {command}\n"


def test_images_build_in_parallel_and_a_failure_stops_only_its_children(
    kiln, engine, small_base, own_name, meeting
):
    good, bad, child, orphan = (f"{own_name}-{each}" for each in ("a", "b", "c", "d"))
    kiln.spec(spec(f"base: {small_base}", f"{meeting} && touch /a"), good)
    kiln.spec(spec(f"base: {small_base}", f"{meeting}; echo 'It broke'; false"), bad)
    kiln.spec(spec(f"parent: {good}", "ls /a"), child)
    kiln.spec(spec(f"parent: {bad}", "true"), orphan)
    error = kiln(
        "lock", "--jobs", "4", "build", "--verbose", status=1, TORCHKILN_BUILD_NETWORK="host"
    ).err
    built = [
        name for name in (good, bad, child, orphan) if engine.config(f"torchkiln/{name}:default")
    ]
    assert built == [good, child]
    assert error.index(f"Building {good}:default: done") < error.index(
        f"Building {child}:default ..."
    )
    assert f"    Building {bad}:default: images/{bad}/image.yaml:4: The step" in error
    assert "It broke" in error
    assert f"Skipping {orphan}:default, because {bad}:default failed." in error


def test_ctrl_c_ends_every_job_and_starts_no_other(kiln, small_base, own_name):
    for image in "abc":
        kiln.spec(spec(f"base: {small_base}", f"sleep 600 # {own_name} {image}"), own_name + image)
    with kiln.start("build", "--verbose", TORCHKILN_JOBS="2") as process:
        try:
            steps = (line for line in process.stderr if "The step `run: sleep" in line)
            next(steps), next(steps)  # wait until both jobs are in their step
            clients = psutil.Process(process.pid).children()
            process.send_signal(signal.SIGINT)
            error = process.communicate(timeout=120)[1]
        finally:
            process.terminate()
    assert (process.returncode, error.strip()) == (130, "Interrupted.")
    assert len(clients) == 2
    assert not any(client.is_running() for client in clients)
    assert not (kiln.root / "build" / f"{own_name}c").exists()
