"""Faults from public bug reports, each seeded in a real image, and the check that names it.

Faults that do not disturb each other share an image.
Those of a launch are in test_gallery_launch.py, and those of training in test_gallery_training.py.
"""

import json
import re
from functools import cache

import pytest

from tests.e2e.gallery.faults import BASE, DELETED, FAULTS, FLEET, HARMLESS, TOKEN
from tests.support.certifying import checks_of, only
from tests.support.packages import write_wheel
from tests.support.workspace import REPOSITORY
from torchkiln.formats.checks import IMAGE_CHECKS, OPTIONAL_IMAGE_CHECKS


def write_spec(kiln, image, spec):
    kiln.write(f"images/{image}/image.yaml", json.dumps(spec).encode())


@pytest.fixture(scope="module")
def gallery(new_kiln):
    kiln = new_kiln()
    kiln.write("images/gallery/plant.sh", (REPOSITORY / "tests/e2e/gallery/plant.sh").read_bytes())
    write_spec(kiln, "gallery", BASE)
    kiln("build")
    return kiln


@pytest.fixture(scope="module")
def examined(gallery, nlp_image):
    """Builds an image with its faults, and runs the checks that should name them."""

    @cache
    def examine(image):
        faults = [fault for fault in FAULTS.values() if fault.image == image]
        folder = gallery.root / "images" / image
        steps = []
        if image == "swapped":
            wheels = write_wheel(folder, "torch", "3.0"), write_wheel(folder, "numpy", "99.0")
            steps = [{"copy": {"from": wheel.name, "to": "/opt/"}} for wheel in wheels]
        if image == "added":
            gallery.write(f"images/{image}/login", DELETED)
            steps = [{"copy": {"from": "login", "to": "/opt/"}}]
        script = "\n".join(fault.run for fault in faults)
        start = (
            "SITE=/usr/local/lib/python3.11/dist-packages" if image == "nlp" else ". /opt/plant.sh"
        )
        steps += [{"run": f"{start}\n{script}"}, *({"env": f.env} for f in faults if f.env)]
        spec = {
            "base": nlp_image if image == "nlp" else "torchkiln/gallery:default",
            "steps": steps,
        }
        spec |= {"entrypoint": "/opt/start", "imports": "json.absent"} if image == "added" else {}
        write_spec(gallery, image, spec)
        gallery.write("torchkiln.yaml", FLEET)
        wanted = only(fault.check for fault in faults)
        return gallery("build", "test", "--image", image, "--json", *wanted, status=1)

    return examine


@pytest.mark.parametrize("name", FAULTS)
def test_the_right_check_names_the_fault(examined, name):
    fault = FAULTS[name]
    check = checks_of(examined(fault.image))[fault.check]
    assert check["status"] == "failed"
    assert fault.words in check["message"]


def test_every_image_check_has_a_fault_here_or_in_test_certifying():
    elsewhere = {"packages-match-lock", "environment-is-as-declared"}
    elsewhere.add("no-known-vulnerabilities")  # in workspace/test_vulnerability_gate.py
    assert {f.check for f in FAULTS.values()} | elsewhere == {*IMAGE_CHECKS, *OPTIONAL_IMAGE_CHECKS}


def test_a_failure_gives_the_doctors_cause_and_fix(examined, run_in):
    finished = examined("added")
    check = checks_of(finished)["compiled-code-loads"]
    said = run_in("torchkiln/gallery:default", "recipes", "doctor", "--explain", check["message"])
    for text in (check["cause"], check["fix"]):
        assert text in " ".join(said.split())
        assert text in finished.err


def test_no_secret_is_repeated_and_nothing_is_pushed(examined, gallery, repository_of):
    text = examined("added").text + gallery("push", "--image", "added", status=1).text
    files = (gallery.root / "build/added/default/results").iterdir()
    text += "".join(file.read_text() for file in files)
    assert TOKEN not in text
    assert DELETED not in text
    assert repository_of(gallery, "added").tags() == []


def test_what_the_base_already_has_is_inherited(examined, gallery):
    examined("added")
    write_spec(gallery, "heir", {"base": "torchkiln/added:default", "steps": [{"run": "true"}]})
    names = {f.check for f in FAULTS.values() if f.image == "added" and f.inheritable}
    names.remove("packages-import")  # nothing has changed, so nothing is imported
    checks = checks_of(gallery("build", "test", "--image", "heir", "--json", *only(names)))
    assert {name: check["status"] for name, check in checks.items()} == dict.fromkeys(
        names, "inherited"
    )


def test_the_printed_waiver_excuses_what_it_names_and_nothing_else(gallery):
    def write(more, waivers=""):
        token = f"printf %s%s {TOKEN[:9]} {TOKEN[9:]}"  # in halves, to keep it out of the history
        run = f". /opt/plant.sh; echo 1/0 > $SITE/shy.py; {token} > /opt/sample; {more}"
        steps = json.dumps([{"run": run}])
        gallery.spec(f"base: torchkiln/gallery:default\nsteps: {steps}\n{waivers}", "waived")

    command = (
        "build",
        "test",
        "--image",
        "waived",
        "--json",
        *only(["packages-import", "no-secrets"]),
    )
    write("true")
    waivers = re.search(r"(?m)^waivers:\n(  .*\n)+", gallery(*command, status=1).err)[0]
    assert re.findall("only: (.*)", waivers) == ['["shy"]', '["/opt/sample"]']
    write("true", waivers)
    assert {check["status"] for check in checks_of(gallery(*command)).values()} == {"waived"}
    write("echo 1/0 > $SITE/broken.py; cp /opt/sample /opt/real", waivers)
    checks = checks_of(gallery(*command, status=1))
    assert [check["culprits"] for check in checks.values()] == [["broken"], ["/opt/real"]]
    assert "shy" not in checks["packages-import"]["message"]


def test_what_only_looks_like_a_fault_raises_no_alarm(gallery):
    env = {
        "LD_LIBRARY_PATH": {"prepend": "/opt/efa"},
        "NCCL_SOCKET_IFNAME": "^docker0,lo",
        "HF_HOME": "/tmp/hf",
        "HF_TOKEN_PATH": "/run/secrets/token",
        "TOKENIZERS_PARALLELISM": "false",
    }
    spec = {
        "base": "torchkiln/gallery:default",
        "entrypoint": "/opt/start",
        "imports": "kernels jit",
    }
    write_spec(
        gallery, "clean", spec | {"steps": [{"run": f". /opt/plant.sh{HARMLESS}"}, {"env": env}]}
    )
    names = [*IMAGE_CHECKS, "listed-modules-import"]
    checks = checks_of(gallery("build", "test", "--image", "clean", "--json", *only(names)))
    assert {name: check["status"] for name, check in checks.items()} == dict.fromkeys(
        names, "passed"
    )
