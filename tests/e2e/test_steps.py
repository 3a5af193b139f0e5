"""Each kind of step, in real builds."""

import json
import re
import uuid

import pytest

from tests.support.packages import sha256, write_tar, write_wheel
from tests.support.servers import free_ports

ODD = "a \"b\" 'c' $HOME ${X:-y} `id` {{ 1 }} \\ é\n# two\n\nRUN false\\"


def test_users_text_stays_text(kiln, engine, run_in):
    name = "it's [a] $FILE*.txt"
    kiln.write(f"images/app/{name}", "content")
    one_line = ODD.partition("\n")[0]
    spec = {
        "base": "cpu",
        "description": ODD,
        "args": {"ARGUMENT": {"text": ODD}},
        "steps": [
            {"env": {"MANY": {"text": ODD}, "ONE": {"text": one_line}}},
            {"env": {"PATH": {"prepend": {"text": "/a $b"}, "append": "/z"}}},
            {
                "env": {
                    "UNSET": {"append": ["/x", "/y"]},
                    "ALSO": {"prepend": "-O2", "separator": " "},
                }
            },
            {"env": {"ALSO": {"append": "-g", "separator": " "}}},
            {"run": f"cat > /script <<'END'\n{ODD}\nEND"},
            {"run": 'printf %s "$STEP$ARGUMENT" > /variables', "env": {"STEP": {"text": ODD}}},
            {"copy": {"from": name, "to": {"text": "/in \"$HOME\" 'x'/"}}},
        ],
        "user": "1234:99",
        "workdir": {"text": "/opt/a $b"},
        "entrypoint": ["env", ODD],
        "cmd": "echo '$x y'",
        "labels": {"team": {"text": one_line}},
    }
    kiln.spec(json.dumps(spec).encode())
    kiln("build", "test", "--only", "environment-is-as-declared")
    config = engine.config(image := "torchkiln/app:default")
    assert [config.env[key] for key in ("MANY", "ONE", "UNSET", "ALSO")] == [
        ODD,
        one_line,
        "/x:/y",
        "-O2 -g",
    ]
    assert re.fullmatch(r"/a \$b:/usr/local/sbin:.*:/z", config.env["PATH"])
    assert not {"STEP", "ARGUMENT"} & set(config.env)
    assert (config.labels["org.opencontainers.image.description"], config.labels["team"]) == (
        ODD,
        one_line,
    )
    runtime = [config.runtime[key] for key in ("User", "WorkingDir", "Entrypoint", "Cmd")]
    assert runtime == ["1234:99", "/opt/a $b", ["env", ODD], ["echo", "$x y"]]
    files = run_in(image, "cat", "/script", "/variables", f"/in \"$HOME\" 'x'/{name}")
    assert files == f"{ODD}\n{ODD}{ODD}content"


def test_variables_are_expanded_from_the_image_at_that_step(kiln, engine, server, run_in):
    archive = write_tar(server.folder / "tool.tar.gz", {"bin/tool": "tool"})
    kiln.write("images/expanding/note", "note")
    spec = f"""
        base: cpu
        args: {{V: "1", PREFIX: {{expand: /opt/v$V}}}}
        steps:
          - env:
              APP: {{expand: $PREFIX/app}}
              ODD: {{expand: '${{APP}}x $$V "\\ `id`'}}
              PATH: {{prepend: [{{expand: $APP/bin}}, /plain]}}
              V: {{expand: $V.0}}
          - copy: {{from: note, to: {{expand: $APP/}}}}
          - download:
              url: {server.url_of(archive)}
              sha256: {sha256(archive)}
              to: {{expand: $APP/$V}}
              extract: true
          - run: printf %s "$OWN" > "$APP/own"
            env: {{OWN: {{expand: '$ODD $$V `id`'}}}}
          - env: {{APP: /srv}}
        workdir: {{expand: $APP$PREFIX}}
        labels: {{prefix: {{expand: $PREFIX}}}}
    """
    kiln.spec(spec, "expanding")
    kiln("build", "test", "--only", "environment-is-as-declared", "--build-arg", "V=2")
    config = engine.config(image := "torchkiln/expanding:default")
    odd = '/opt/v2/appx $V "\\ `id`'
    assert [config.env[name] for name in ("APP", "ODD", "V")] == ["/srv", odd, "2.0"]
    assert config.env["PATH"].startswith("/opt/v2/app/bin:/plain:/usr/local/sbin:")
    assert (config.runtime["WorkingDir"], config.labels["prefix"]) == ("/srv/opt/v2", "/opt/v2")
    files = [f"/opt/v2/app/{name}" for name in ("note", "2.0/bin/tool", "own")]
    assert run_in(image, "cat", *files) == f"notetool{odd} $V `id`"

    kiln.spec("base: cpu\nsteps:\n  - env: {MPI_HOME: {expand: $OPAL_PREFIX}}", "expanding")
    assert "image.yaml:3: The image has no variable OPAL_PREFIX" in kiln("build", status=2).err


def test_a_command_that_fails_before_others_fails_the_step(kiln):
    kiln.spec("base: cpu\nsteps:\n  - run:\n    - cd /nowhere && make\n    - echo done")
    error = kiln("build", status=1).err
    assert "image.yaml:3: The step `run: cd /nowhere && make ...` failed." in error
    assert "/nowhere: No such file or directory" in error


def test_copy_download_arguments_and_uninstall(kiln, server, run_in):
    archive = write_tar(server.folder / "tool.tar.gz", {"bin/tool": "tool"})
    kiln.write("images/app/conf/deep/a.txt", "a")
    kiln.spec(f"""
        base: cpu
        args: {{GREETING: hello}}
        steps:
          - copy: {{from: conf, to: /opt/conf, mode: 644}}
          - download: {{url: "{server.url_of(archive)}", sha256: {sha256(archive)}, to: /opt/t, extract: true}}
          - download: {{url: "{server.url_of(archive)}", sha256: {sha256(archive)}, to: /opt/, mode: 755}}
          - run: echo "$GREETING" > /opt/greeting
          - uninstall: network*
    """)
    kiln("build", "--build-arg", "GREETING=hi")
    script = "cat /opt/conf/deep/a.txt /opt/t/bin/tool /opt/greeting; stat -c %a /opt/tool.tar.gz; pip list"
    output = run_in("torchkiln/app:default", "sh", "-c", script, options=["--user=4242"])
    assert output.startswith("atoolhi\n755\n")
    assert "sympy" in output
    assert "networkx" not in output
    assert (
        "No selected image has the build argument X"
        in kiln("build", "--build-arg", "X=1", status=2).err
    )


def test_a_download_with_another_checksum_is_refused(kiln, server):
    file = write_tar(server.folder / "tool.tar.gz", {"a": "b"})
    kiln.spec(
        f"base: cpu\nsteps:\n  - download:\n      url: {server.url_of(file)}\n      sha256: {'0' * 64}\n      to: /x"
    )
    assert (
        f"image.yaml:5: tool.tar.gz has the SHA-256 {sha256(file)}" in kiln("build", status=1).err
    )


def test_apt_versions_and_unlocked_packages_are_recorded_and_a_mirror_is_used(kiln, server, run_in):
    write_wheel(kiln.root / "images/app", "stray", "2.0")
    kiln.spec("""
        base: cpu
        steps:
          - apt: tree
            mirror: http://deb.debian.org/debian/
          - copy: {from: stray-2.0-py3-none-any.whl, to: /opt/}
          - run: pip install --no-index /opt/stray-2.0-py3-none-any.whl
    """)
    kiln("build")
    packages = json.loads((kiln.root / "build/app/default/packages.json").read_text())
    version = run_in(
        "torchkiln/app:default", "dpkg-query", "--show", "--showformat=${Version}", "tree"
    )
    assert (packages["apt_added"], packages["unlocked"]) == ({"tree": version}, {"stray": "2.0"})

    kiln.spec("base: cpu\nsteps: [apt: tree]")
    kiln("build", status=1, TORCHKILN_APT_MIRROR=f"{server.address}/empty")
    assert "/empty/dists/bookworm/InRelease" in server.requests


def test_a_failed_build_shows_step_line_and_log_and_stops_only_its_children(kiln):
    kiln.spec(
        "base: cpu\nsteps:\n  - run: 'true'\n  - env: {A: b}\n  - run: seq 100 && exit 7\n  - run: 'true'",
        "bad",
    )
    kiln.spec("parent: bad", "child")
    kiln.spec("base: cpu", "good")
    error = kiln("build", status=1).err
    assert "images/bad/image.yaml:5: The step `run: seq 100 && exit 7` failed." in error
    assert "    99\n    100\n    (exit code: 7)" in error
    assert "Skipping child:default, because bad:default failed." in error
    assert [s["image"] for s in kiln("status", "--json").json if s["build"] == "current"] == [
        "good"
    ]


def test_a_step_notices_that_what_it_relied_on_is_gone(kiln):
    write_wheel(kiln.root / "images/app", "graphs", "1.0", ["networkx"])
    kiln.spec(
        "base: cpu\nsteps:\n  - run: pip uninstall -y networkx\n  - pip: graphs-1.0-py3-none-any.whl"
    )
    error = kiln("build", status=1).err
    assert "image.yaml:4: The `pip` step failed" in error
    assert "locked against networkx 3.6.1, but an earlier step removed it" in error


def test_credentials_and_secrets_reach_no_layer_lock_or_log(kiln, server, docker, run_in):
    token, name = f"t0ken-{uuid.uuid4().hex}", f"private{uuid.uuid4().hex[:8]}"
    server.login = f"ci:{token}"
    server.wheel(name, "1.0")
    by_url = write_wheel(server.folder, f"{name}url", "1.0")
    kiln.spec(f"""
        base: cpu
        steps:
          - pip: [{name}, "{server.url_of(by_url).replace("//", f"//ci:{token}@")}"]
            indexes: {server.url.replace("//", "//ci:${TOKEN}@")}
          - run: echo "{name} $TOKEN"; printf %s "$TOKEN" | wc -c > /length
            secrets: TOKEN
    """)
    output = kiln("build", TOKEN=token).text
    image = "torchkiln/app:default"
    assert run_in(
        image, "python3", "-c", f"import {name}, {name}url; print(open('/length').read())"
    ).strip() == str(len(token))
    written = [
        *kiln.root.glob("images/app/*.json"),
        *filter(lambda p: p.is_file(), kiln.root.glob("build/**/*")),
    ]
    stored = output + "".join(file.read_text() for file in written)
    assert f"{name} ****" in stored
    assert token not in stored + docker("inspect", image) + docker("history", "--no-trunc", image)
    # What steps write gets a time in the year 2000.
    added = r"find / -xdev -type f \( -newer /usr/local/bin/pip -o ! -newermt 2001-01-01 \) -print0"
    search = f"{added} | xargs -0 grep -l -e"
    assert run_in(image, "sh", "-c", f"{search} {token} -e '^{len(token)}$'; true") == "/length\n"

    kiln.spec("base: cpu\nsteps:\n  - run: 'true'\n    secrets: ABSENT")
    assert "image.yaml:3: This needs the secret ABSENT" in kiln("build", status=2).err


@pytest.mark.slow
def test_an_existing_dockerfile_is_adopted_and_extended(kiln, shipped_built, run_in):
    write_wheel(kiln.root / "images/app", "tiny", "1.0")
    note = kiln.write("images/app/note.txt", "first")
    kiln.write("images/app/Dockerfile", """
        FROM torchkiln/pytorch:cpu
        ARG SUFFIX
        COPY note.txt /
        RUN echo "$SUFFIX" >> /note.txt
        RUN chmod 640 /usr/local/lib/python3.11/dist-packages/numpy/py.typed /usr/local/lib/python3.11/dist-packages/numpy/__init__.pyi
        USER nobody
        ENTRYPOINT ["echo", "an application"]
    """)  # fmt: skip
    kiln.spec(
        "dockerfile: Dockerfile\ncertify: cpu\nargs: {SUFFIX: '!'}\nsteps: [pip: tiny-1.0-py3-none-any.whl]"
    )
    kiln("build", "test", "--only=packages-match-lock", "--only=base-is-untouched", "--only=nccl")
    assert (
        run_in("torchkiln/app:default", "sh", "-c", "cat /note.txt; whoami") == "first!\nnobody\n"
    )
    note.write_text("second")
    assert "is out of date" in kiln("build", "--locked", status=1).err
    kiln("build")
    assert run_in("torchkiln/app:default", "cat", "/note.txt") == "second!\n"


def test_force_runs_the_steps_again(kiln, run_in):
    kiln.spec("base: cpu\nsteps: [run: date +%s%N > /built]")
    times = []
    for flags in ([], [], ["--force"]):
        kiln("build", *flags)
        times.append(run_in("torchkiln/app:default", "cat", "/built"))
    assert times[0] == times[1] != times[2]


@pytest.mark.slow
def test_replacing_torch_on_purpose(kiln, run_in):
    write_wheel(kiln.root / "images/app", "torch", "3.0")
    kiln.spec("base: cpu\nreplace: [torch]\nsteps: [pip: torch-3.0-py3-none-any.whl]")
    kiln("build", "test", "--only", "base-is-untouched", "--only", "packages-match-lock")
    assert (
        run_in("torchkiln/app:default", "python3", "-c", "import torch; print(torch.VERSION)")
        == "3.0\n"
    )


@pytest.mark.full
def test_behind_a_proxy_steps_get_it_and_the_image_does_not(kiln, cpu_base, docker, run_in):
    """Nothing listens there, so a request to the registry or among the ranks would fail."""
    proxy = f"http://127.0.0.1:{free_ports(1)[0]}"
    proxies = {"default": {"httpProxy": proxy, "httpsProxy": proxy}}
    kiln.write("docker/config.json", json.dumps({"proxies": proxies}))
    kiln.env |= {"DOCKER_CONFIG": str(kiln.root / "docker"), "NO_PROXY": "", "no_proxy": ""}
    kiln.env |= {"http_proxy": proxy, "https_proxy": proxy}
    step = f"echo {uuid.uuid4()} $https_proxy > /seen"
    kiln.spec(json.dumps({"base": "cpu", "certify": "cpu", "steps": [{"run": step}]}))
    kiln("build", "test", "push")
    assert run_in(image := "torchkiln/app:default", "cat", "/seen").split()[1:] == [proxy]
    assert proxy not in docker("inspect", image) + docker("history", "--no-trunc", image)
