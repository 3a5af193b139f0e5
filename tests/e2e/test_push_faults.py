"""Whatever breaks in a push, no release lacks its certificate or changes, and a retry completes."""

import itertools
import shutil
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import pytest

from tests.support.proxy import HANG_UP, behind, proxy_before
from tests.support.repositories import named_by, releases
from tests.support.tiny_images import history, push, snapshot, tiny_image, tiny_root
from torchkiln.errors import KilnError, Refused, Unavailable
from torchkiln.registry import connection
from torchkiln.releases.candidates import push_candidate
from torchkiln.releases.revoke import revoke
from torchkiln.releases.tags import Listing

PATIENCE = 120


def lose_the_response(request):
    request.forward()
    return HANG_UP


def cut_the_response(request):
    status, headers, body = request.forward()
    announced = headers | {
        "Content-Length": len(body)
    }  # a long answer comes in chunks, without one
    return (status, announced, body[: len(body) // 2]) if body else HANG_UP


def stall(request):
    """Until the client gives up, or at most for `server.longest_stall` seconds."""
    request.connection.settimeout(request.server.longest_stall)
    with suppress(OSError):
        request.connection.recv(1)
    return HANG_UP


FAULTS = {
    "500": lambda request: (500, {}, b""),
    "429": lambda request: (429, {"Retry-After": "0"}, b""),
    "cut before": lambda request: HANG_UP,
    "cut during": cut_the_response,
    "cut after": lose_the_response,
    "stall": stall,
}
QUICK = {("cut after", True), ("500", False)}


class Breaker:
    """A habit that breaks the request with this index."""

    def __init__(self, index, fault):
        self.index, self.fault, self.seen, self.struck = index, fault, 0, threading.Event()

    def __call__(self, request):
        self.seen += 1
        if self.seen - 1 != self.index:
            return None
        self.struck.set()
        return self.fault(request)


def assert_sound(repository, before=None):
    """`before` is an earlier snapshot, of which only the alias may have changed."""
    now, found = snapshot(repository), list(releases(repository))
    assert [each.problem for each in found] == [None] * len(found)
    assert now.get("cpu") in {None, *(each.verified.reference.digest for each in found)}
    assert now.items() >= {(t, digest) for t, digest in (before or {}).items() if t != "cpu"}


def lose_patience_at_the_stall(proxy, repository, monkeypatch):
    """Only the request that stalls gets a short time-out, so a busy machine trips no other."""
    session = repository._connection._session
    send, turn = session.send, threading.RLock()

    def send_in_time(request, **options):
        breaker = proxy.habit
        if breaker.fault is not stall:
            return send(request, **options)
        with turn:  # Requests that overtook each other would swap their time-outs.
            if breaker.seen != breaker.index:
                return send(request, **options)
            try:
                return send(request, **options | {"timeout": (PATIENCE, 0.05)})
            finally:
                assert breaker.struck.wait(PATIENCE)

    monkeypatch.setattr(session, "send", send_in_time)


@pytest.mark.parametrize(
    ("fault", "retries"),
    [
        pytest.param(name, retries, marks=[] if (name, retries) in QUICK else [pytest.mark.full])
        for name in FAULTS
        for retries in (True, False)
    ],
)
@pytest.mark.slow
def test_each_request_of_a_release_broken_in_turn(app, registry, monkeypatch, fault, retries):
    """With retries the push heals itself. Without, it dies at that request and is run again."""
    monkeypatch.setattr(connection, "PAUSES", (0, 0, 0) if retries else ())
    if not retries:  # A request that only reads ahead may fail without harm, so none is made.
        monkeypatch.setattr("torchkiln.registry.store._MAX_BATCH", 1)
    with proxy_before(registry) as proxy:
        proxy.longest_stall, proxied = PATIENCE, behind(proxy, app)
        history(proxied, 0)
        first = snapshot(app)
        lose_patience_at_the_stall(proxy, proxied, monkeypatch)
        for index in itertools.count():
            image = tiny_image(app, 24 * (index + 1))
            proxy.habit = breaker = Breaker(index, FAULTS[fault])
            try:
                release = push(proxied, image)
            except Unavailable:
                assert not retries
                assert next(releases(app)).is_good
                release = push(app, image)
            else:
                assert retries or not breaker.struck.is_set(), "a fault was taken for an answer"
            assert named_by(app, "cpu") == release.digest
            if not breaker.struck.is_set():
                break
    assert index > 12
    assert_sound(app, first)
    assert len(Listing(app.tags()).releases) == sum(t.startswith("cert-") for t in app.tags())


@pytest.mark.full
def test_each_request_of_the_engines_upload_broken_in_turn(
    kiln, repository_of, registry, engine, tmp_path
):
    """The engine waits 5 s before it tries a layer again, so the cases run in parallel."""

    def attempt(index, fault):
        name = uuid.uuid4().hex
        (root := tmp_path / name).write_bytes(tiny_root())
        engine.import_root(root, tag := f"torchkiln-test/faults:{name}")
        config, app = engine.config(tag), repository_of(kiln, name)
        breaker = Breaker(index, FAULTS[fault])

        def habit(request):
            return breaker(request) if request.headers["User-Agent"].startswith("docker") else None

        def whole_push():
            proxied = behind(proxy, app)
            return push(proxied, push_candidate(engine, proxied, tag, config, "cpu", print))

        with proxy_before(registry, habit) as proxy:
            proxy.longest_stall = 1
            try:
                release = whole_push()
            except KilnError:
                assert breaker.struck.is_set()
                assert snapshot(app) == {}
                release = whole_push()
            finally:
                engine.untag(tag)
        assert_sound(app)
        assert named_by(app, "cpu") == release.digest
        return breaker.seen

    requests = attempt(None, "500")
    assert requests > 8
    cases = itertools.product(range(requests), ["500", "429", "cut after", "stall"])
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda case: attempt(*case), cases))


@pytest.mark.parametrize("rival", ["same", "newer", "older", "revoke"])
@pytest.mark.parametrize("tag", ["cert-", "cpu-", "cpu"])
def test_a_rival_gets_in_just_before_each_write(app, registry, rival, tag):
    [first], ours, outcomes = history(app, 0), tiny_image(app, 2), []
    theirs = ours if rival == "same" else tiny_image(app, 3 if rival == "newer" else 1)

    def habit(request):
        written = request.written_tag or ""
        if not outcomes and (written.startswith(tag) if tag.endswith("-") else written == tag):
            if rival == "revoke":
                reference = app.reference.with_digest(ours.manifest.digest)
                outcomes.append(revoke(app, reference, "too late", None))
            else:
                outcomes.append(push(app, theirs))

    outcome = pytest.raises(Refused, match="too late") if rival == "revoke" else nullcontext()
    with proxy_before(registry, habit) as proxy, outcome:
        push(behind(proxy, app), ours)
    assert outcomes
    assert_sound(app)
    winners = {"newer": theirs.manifest.digest, "revoke": first.digest}
    assert named_by(app, "cpu") == winners.get(rival, ours.manifest.digest)


@pytest.fixture
def new_runner(new_kiln, shipped_pytorch):
    """A workspace with pytorch:cpu and its real results, which pushes to `prefix`."""

    def make(prefix):
        kiln = new_kiln()
        kiln.env["TORCHKILN_REGISTRY"] = prefix
        for folder in ("images/pytorch", "build/pytorch"):
            shutil.copytree(shipped_pytorch.root / folder, kiln.root / folder)
        return kiln

    return make


@pytest.fixture
def pytorch(kiln, shipped_pytorch, repository_of):
    """A repository with no tag. It has the large layers, which spares the engine their upload."""
    source, target = repository_of(shipped_pytorch, "pytorch"), repository_of(kiln, "pytorch")
    for blob in source.blobs_of(source.manifest("cpu")):
        target.upload(blob)
    return target


def prefix_through(proxy, repository):
    return behind(proxy, repository).reference.name.rpartition("/")[0]


@pytest.mark.full
def test_a_real_push_killed_after_each_tag(new_runner, pytorch, registry, engine):
    written = []

    def habit(request):
        if request.written_tag:
            written.append(request.written_tag)
            request.forward()
            process.kill()
            return HANG_UP
        return None

    with proxy_before(registry, habit) as proxy:
        kiln, before = new_runner(prefix_through(proxy, pytorch)), {}
        for _ in range(12):
            with kiln.start("push") as process:
                _, error = process.communicate(timeout=600)
            assert process.returncode in (0, -9), error
            assert_sound(pytorch, before)
            before = snapshot(pytorch)
            if process.returncode == 0:
                break
        engine.untag(str(behind(proxy, pytorch).reference.with_tag(written[0])))
    assert process.returncode == 0
    assert "cpu" in written
    assert len(written) >= 4


@pytest.mark.full
def test_two_real_pushes_at_once(new_runner, pytorch, registry):
    both_found_nothing = threading.Barrier(2)

    def habit(request):
        if (request.written_tag or "").startswith("cert-"):
            both_found_nothing.wait(PATIENCE)

    with proxy_before(registry, habit) as proxy, ThreadPoolExecutor() as pool:
        runners = [new_runner(prefix_through(proxy, pytorch)) for _ in range(2)]
        [one], [other] = pool.map(lambda kiln: kiln("push", "--json").json, runners)
    assert not both_found_nothing.broken
    assert one["digest"] == other["digest"] == named_by(pytorch, "cpu")
    assert_sound(pytorch)
    assert len(list(releases(pytorch))) == 1
