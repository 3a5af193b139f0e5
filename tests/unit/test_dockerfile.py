"""From spec to Dockerfile: properties of the text, hadolint, and what counts as a change."""

import json
import re
import shutil
import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.workspace import PROGRAMS, REPOSITORY
from torchkiln.build.dockerfile import render
from torchkiln.build.inputs import NO_SITE, inputs_hash
from torchkiln.build.plan import Plan
from torchkiln.errors import BadInput
from torchkiln.parsing.shell import ends_in_backslash, read_script
from torchkiln.spec.settings import Settings
from torchkiln.spec.steps.script import CHECK
from torchkiln.spec.workspace import Workspace

reuses_its_workspace = settings(
    suppress_health_check=[HealthCheck.function_scoped_fixture], deadline=None, max_examples=60
)
pieces = [
    "\n",
    "\r",
    "\\",
    '"',
    "'",
    "$A",
    "${A}",
    "{{ 1 }}",
    "{%",
    "#",
    " ",
    "<<E",
    "[",
    "--",
    "\nE\n",
    "\nUSER x",
    "\u2028",
    "é",
    "a",
]
texts = st.lists(
    st.sampled_from(pieces) | st.characters(min_codepoint=1, max_codepoint=0xD7FF)
).map("".join)


def plan_for(kiln, spec):
    kiln.spec(json.dumps(spec).encode())
    return Plan.of(Workspace(kiln.root).select("app")[0], None, [])


def instructions(dockerfile):
    """As Docker reads them: comments and blank lines go first, then continued lines are joined."""
    lines = [
        line
        for line in dockerfile.text.split("\n")
        if line.strip() and not line.lstrip().startswith("#")
    ]
    joined = re.sub(r"\\[ \t]*\n", "", "\n".join(lines))
    return [
        tuple(line.split(" ", 1)) for line in joined.split("\n") if not line.startswith("ARG KILN_")
    ]


def expanded(quoted, arguments):
    assert re.fullmatch(r'"(\\.|[^"\\])*"', quoted)
    return re.sub(
        r"\\(.)|\$\{?(\w*)\}?", lambda found: found[1] or arguments[found[2]], quoted[1:-1]
    )


def is_finished(command):
    return read_script(command).open_heredoc is None and not ends_in_backslash(command)


@reuses_its_workspace
@given(value=texts, command=texts.filter(str.strip).filter(is_finished))
def test_text_adds_no_instruction_and_reads_back_the_same(kiln, value, command):
    def rendered(value, command):
        steps = [{"env": {"X": {"text": value}}}, {"run": command}]
        spec = {
            "base": "cpu",
            "description": value,
            "steps": steps,
            "cmd": [value],
            "labels": {"l": {"text": value}},
        }
        return render(plan_for(kiln, spec), NO_SITE)

    found = instructions(dockerfile := rendered(value, command))
    assert [keyword for keyword, _ in found] == [
        keyword for keyword, _ in instructions(rendered("v", "c"))
    ]
    (_, env), (_, run), (_, cmd) = found[2], found[3], found[-1]
    assert expanded(env.removeprefix("X="), dockerfile.arguments) == value
    run = re.sub(r"^--mount=\S+ +", "", run, count=1)
    script = json.loads(run)[-1].removeprefix("set -e\n") if run.startswith("[") else run
    assert re.sub(r"^set -e; +", "", script).replace(CHECK, "") == command.strip("\n")
    assert json.loads(cmd) == [value]


keys = st.sampled_from(
    [
        "base",
        "steps",
        "variants",
        "pip",
        "apt",
        "run",
        "env",
        "copy",
        "from",
        "to",
        "only",
        "build",
        "user",
        "args",
        "prepend",
        "expand",
        "text",
        "workdir",
        "cmd",
    ]
)
data = st.recursive(
    st.none()
    | st.sampled_from(["cpu", "/x", ".", "-r", "a b", "a @ b", "git+https://[", ""])
    | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=8,
)


@reuses_its_workspace
@given(top=st.dictionaries(keys, data, max_size=1), step=st.dictionaries(keys, data, max_size=2))
def test_any_spec_is_rendered_or_refused_with_its_place(kiln, top, step):
    try:
        outcome = render(plan_for(kiln, {"base": "cpu", "steps": [step]} | top), Settings()).text
    except BadInput as error:
        outcome = str(error)
    assert outcome.startswith(("# Rendered by torchkiln", "images/app/image.yaml:1: "))


@pytest.mark.parametrize("site", [{}, {"TORCHKILN_APT_MIRROR": "https://mirror.test/ubuntu"}])
def test_rendered_dockerfiles_pass_hadolint(kiln, site):
    shutil.copytree(REPOSITORY / "examples/images", kiln.root / "images", dirs_exist_ok=True)
    kiln.write("ca.pem", "certificates")
    kiln.spec(f"""
        base: cpu
        description: "two\\nlines"
        args: {{A: b}}
        steps:
          - apt: [git, curl=7.*]
          - uninstall: sympy
          - env: {{C: /opt, D: {{expand: $C/$A}}}}
          - env: {{PATH: {{prepend: /opt/bin}}, B: "c\\nd"}}
          - run: make | tee log
            env: {{JOBS: 4}}
            secrets: TOKEN
          - run: |
              # a comment
              make && make install
              ldconfig
          - copy: {{from: image.yaml, to: /opt/, mode: 644}}
          - download: {{url: "https://a.test/b.tgz", sha256: {"0" * 64}, to: /opt, extract: yes}}
        user: "1000"
        workdir: /data
        cmd: python
    """)
    files = kiln("render", TORCHKILN_CA_BUNDLE="ca.pem", **site).out.split()
    assert len(files) == 21
    linted = subprocess.run(
        [PROGRAMS / "hadolint", *files], cwd=kiln.root, capture_output=True, text=True
    )
    assert (linted.returncode, linted.stdout) == (0, "")


def test_the_inputs_hash_follows_a_scripts_comments_and_not_the_hosts_ca(kiln, monkeypatch):
    def hash_with(script):
        return inputs_hash(plan_for(kiln, {"base": "cpu", "steps": [{"run": script}]}))

    plain = hash_with("a\n# b")
    assert hash_with("a\n# c") != plain
    monkeypatch.setenv("SSL_CERT_FILE", str(kiln.write("ca.pem", "ours")))
    assert hash_with("a\n# b") == plain
