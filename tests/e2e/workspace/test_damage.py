"""Files that are cut short, lost or edited at a bad moment lead to no dead end and no wrong skip."""

import shutil
import threading
import uuid
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.certifying import checks_of
from tests.support.packages import sha256, source_files, write_files
from tests.support.servers import serving_http
from tests.support.small_base import pass_tests
from torchkiln.certify.results_files import store_in, stored_in
from torchkiln.paths import Home
from torchkiln.spec.settings import load_settings


def cut_short(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


@pytest.mark.full
def test_caches_repair_themselves(kiln, engine, small_base, own_name, run_in, tmp_path):
    usual, home = Home(load_settings(kiln.root).home), Home(tmp_path / "home")
    shutil.copytree(usual.store / "tools", home.store / "tools")
    kiln.env |= {"TORCHKILN_HOME": str(tmp_path / "home"), **engine.env}
    write_files(kiln.root / f"images/{own_name}/ours", source_files("ours", "1.0"))
    kiln.spec(f"certify: cpu\nbase: {small_base}\nsteps: [pip: ./ours]", own_name)
    kiln("build")

    for damage in (cut_short, lambda file: file.unlink()):
        [wheel] = home.store.glob("built/*/*/*.whl")
        for file in [wheel, *home.probe_cache.iterdir()]:
            damage(file)
        kiln("build", "--force")
        assert run_in(f"torchkiln/{own_name}:default", "python3", "-c", "import ours") == ""


def test_force_replaces_results_that_were_cut_short(kiln, small_base, own_name):
    kiln.spec(f"certify: cpu\nbase: {small_base}", own_name)
    kiln("build", "test", "--only=no-secrets")
    cut_short(kiln.root / f"build/{own_name}/default/results/image.json")

    assert "Run `torchkiln test --force`" in kiln("test", "--only=no-secrets", status=2).err
    assert "could not be read" in kiln("test", "--only=no-secrets", "--force").err
    kiln("status")


def test_a_file_that_is_edited_during_a_build_and_restored(
    kiln, small_base, own_name, run_in, tmp_path
):
    """The download holds the build up after it has hashed its inputs, and before it copies."""
    note, edited = kiln.write(f"images/{own_name}/note", b"first"), threading.Event()
    for name in ("one", "two"):
        (tmp_path / name).write_text(uuid.uuid4().hex)

    class Editing(SimpleHTTPRequestHandler):
        def send_head(self):
            note.write_text("first" if edited.is_set() else "edited")
            edited.set()
            return super().send_head()

    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Editing, directory=tmp_path))
    with serving_http(server) as address:
        one, two = (
            f"download: {{url: '{address}/{name}', sha256: '{sha256(tmp_path / name)}', to: /}}"
            for name in ("one", "two")
        )
        steps = f"[{one}, copy: {{from: note, to: /note}}, {two}]"
        kiln.spec(f"certify: cpu\nbase: {small_base}\nsteps: {steps}", own_name)
        assert f"images/{own_name}/note changed during the build" in kiln("build").err

    assert "is up to date" in kiln("build").err
    assert run_in(f"torchkiln/{own_name}:default", "cat", "/note") == "first"


def test_the_same_for_a_dockerfiles_context(kiln, small_base, own_name, tmp_path):
    note, edits = kiln.write(f"images/{own_name}/note", b"first"), []

    class Editing(SimpleHTTPRequestHandler):
        def send_head(self):
            if not edits:
                edits.append(note.write_text("first"))
            return super().send_head()

    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Editing, directory=tmp_path))
    with serving_http(server) as address:
        ask = f"from urllib.request import urlopen; urlopen('{address}/?{own_name}')"
        lines = f'FROM {small_base}\nCOPY note /\nRUN python3 -c "{ask}"'
        kiln.write(f"images/{own_name}/Dockerfile", lines.encode())
        kiln.spec("dockerfile: Dockerfile\ncertify: cpu", own_name)
        said = kiln("build", TORCHKILN_BUILD_NETWORK="host").err

    assert f"note changed during the build. Starting {own_name}:default again." in said


def test_no_secrets_searches_again_once_a_secret_is_set(kiln, engine, small_base, own_name):
    step = f"{{run: 'echo $OURS > /leak # {own_name}', secrets: OURS}}"
    kiln.spec(f"certify: cpu\nbase: {small_base}\nsteps: [{step}]", own_name)
    kiln("build", OURS="t0ps3cret-value")
    check = checks_of(kiln("test", "--only=no-secrets", "--json"))["no-secrets"]
    assert check["status"] == "passed"
    assert "Not searched for OURS, which is not set." in check["message"]

    [search] = stored_in(results := kiln.root / f"build/{own_name}/default/results")
    pass_tests(kiln, engine, own_name)
    checks, recipes = stored_in(results)
    whole = [each for each in checks.checks if each.name != "no-secrets"] + search.checks
    search = search.model_copy(update={"checks": whole, "partial": False})
    store_in(results, own_name, [search, recipes])
    assert "has been tested" in kiln("stage").err

    assert kiln("status", "--json", OURS="t0ps3cret-value").json[0]["test"] == "stale"
    assert "/leak holds the secret OURS" in kiln("stage", status=1, OURS="t0ps3cret-value").text
