"""Locking `pip` steps, with the real uv and an index on loopback."""

import pytest

from tests.support.locking import BASE, TORCH, added, refusal
from tests.support.packages import serve_index, sha256, write_wheel
from torchkiln.errors import Failed, Unavailable
from torchkiln.formats.inventory import Distribution
from torchkiln.lock.protection import protected_packages


def test_protected_are_the_stack_and_what_links_against_torch():
    assert protected_packages(BASE) == ["kernels", "numpy", "torch", "torchvision"]


def test_what_the_base_has_drops_out_and_files_are_named_by_hash(lock, index):
    wheel = index.wheel("trainer", "1.0", ["torch>=2.0", "sympy", "numpy"])
    [section] = lock(["pip: trainer"])
    assert [(p.origin.file, p.origin.sha256) for p in section.added] == [
        (wheel.name, sha256(wheel))
    ]
    assert section.relies_on == {"numpy": "1.24.4", "sympy": "1.12", "torch": TORCH}
    assert "127.0.0.1" not in section.model_dump_json()


def test_an_older_release_is_chosen_rather_than_replacing_torch(lock, index):
    index.wheel("trainer", "1.0", ["torch>=2.0"])
    index.wheel("trainer", "2.0", ["torch>=2.3"])
    assert added(lock(["pip: trainer"])) == {"trainer": "1.0"}


def test_a_pin_that_would_replace_torch_is_refused_with_line_cause_and_fix(lock, index):
    index.wheel("torchaudio", "2.3.1", ["torch==2.3.1"])
    message = refusal(lock, ["pip: [sympy,\n     torchaudio==2.3.1]"])
    assert message.startswith(
        "images/app/image.yaml:5: torchaudio==2.3.1 needs torch==2.3.1, "
        f"but the base ships torch {TORCH}."
    )
    assert "`replace: [torch]`" in message


def test_a_dependency_of_a_dependency_cannot_replace_numpy(lock, index):
    index.wheel("numpy", "2.1.0")
    index.wheel("inner", "1.0", ["numpy>=2"])
    index.wheel("outer", "1.0", ["inner"])
    assert "outer needs numpy>=2, but the base ships numpy 1.24.4" in refusal(lock, ["pip: outer"])


@pytest.mark.parametrize(
    "step", ["pip: torch==2.3.1", "uninstall: torch*", "pip: ./torch-9-py3-none-any.whl"]
)
def test_naming_a_protected_package_needs_replace(lock, kiln, step):
    write_wheel(kiln.root / "images/app", "torch", "9")
    assert "replace: [torch" in refusal(lock, [step])


def test_replace_allows_it_and_reports_the_orphans(lock, capsys):
    [section] = lock(["pip: torch==2.3.1"], top="replace: torch")
    assert [(p.version, p.replaces) for p in section.added] == [("2.3.1", TORCH)]
    assert section.orphans == ["kernels", "torchvision"]
    assert "This orphans kernels, torchvision" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("library", "orphans"), [("libjit.so.13", []), ("libjit.so.14", ["solver"])]
)
def test_another_build_of_a_library_orphans_nothing_while_its_name_stays(
    lock, index, library, orphans
):
    installed = {
        "nvidia-jit": Distribution(version="1", libraries=["libjit.so.13"]),
        "solver": Distribution(version="1", links=["libjit.so.13"]),
    }
    index.wheel("nvidia-jit", "2", files={f"jit/{library}": ""})
    [section] = lock(["pip: nvidia-jit==2"], top="replace: nvidia-jit", installed=installed)
    assert section.orphans == orphans


def test_what_was_uninstalled_is_resolved_afresh(lock):
    sections = lock(["uninstall: [sympy]", "pip: sympy"])
    assert (sections[0].removed, added(sections)) == (["sympy"], {"sympy": "1.14"})


@pytest.fixture
def transformers(index):
    for version in ("4.57.6", "5.0.0", "5.14.1", "5.20.2"):
        index.wheel("transformers", version)


@pytest.mark.parametrize(
    ("torch", "chosen"),
    [("2.2.0a0", "4.57.6"), (TORCH, "5.0.0"), ("2.5.0a0+x", "5.14.1"), ("2.8.0a0+x", "5.20.2")],
)
def test_transformers_is_the_newest_that_keeps_torch_on(lock, transformers, torch, chosen):
    installed = {"torch": Distribution(version=torch)}
    assert added(lock(["pip: transformers"], installed=installed)) == {"transformers": chosen}


def test_a_future_transformers_is_judged_by_its_torch_extra(lock, index, transformers):
    index.wheel("transformers", "6.1.0", ["torch>=2.9; extra == 'torch'"], extras=["torch"])
    installed = {"torch": Distribution(version="2.8.0a0+x")}
    assert added(lock(["pip: transformers"], installed=installed)) == {"transformers": "5.20.2"}


def test_a_pinned_transformers_that_turns_torch_off_is_refused(lock, transformers):
    message = refusal(lock, ["pip: transformers==5.20.2"])
    assert "image.yaml:4: transformers==5.20.2 would turn PyTorch off" in message
    assert "transformers<5.1" in message


def test_an_upgrade_that_breaks_a_base_package_is_avoided(lock, index):
    index.wheel("tables", "1.0", ["arrow>=12"])
    index.wheel("tables", "2.0", ["arrow>=15"])
    assert added(lock(["pip: tables"])) == {"tables": "1.0"}


@pytest.mark.parametrize("step", ["pip: arrow>=15", "{pip: arrow>=15, dependencies: false}"])
def test_an_upgrade_that_must_break_a_base_package_is_refused(lock, step):
    message = refusal(lock, [step])
    assert "would change arrow to 20.0, but frames 24.2" in message
    assert "needs arrow==14.*" in message


def test_upgrading_both_is_allowed(lock, index):
    index.wheel("frames", "25.0", ["arrow"])
    assert added(lock(["pip: [arrow>=15, frames>=25]"])) == {"arrow": "20.0", "frames": "25.0"}


def test_a_conflict_that_the_base_already_has_is_left_alone(lock, index):
    index.wheel("frames", "24.2", ["arrow==14.*", "never-installed"])
    index.wheel("never-installed", "1.0")
    index.wheel("plots", "1.0", ["frames"])
    assert added(lock(["pip: plots"])) == {"plots": "1.0"}


def test_upgrading_a_package_without_record_is_announced(lock, index, capsys):
    index.wheel("pyyaml", "6.0")
    assert added(lock(["pip: pyyaml>=6"])) == {"pyyaml": "6.0"}
    assert "pyyaml 5.4 has no RECORD" in capsys.readouterr().err


def test_pins_stay_until_they_no_longer_fit_or_are_upgraded(lock, index):
    for name in ("one", "two"):
        index.wheel(name, "1.0")
    old = lock(["pip: [one, two]"])
    for name in ("one", "two", "three"):
        index.wheel(name, "2.0")
    assert added(lock(["pip: one two three"], pins=old)) == {
        "one": "1.0",
        "two": "1.0",
        "three": "2.0",
    }
    assert added(lock(["pip: [one>1, two]"], pins=old)) == {"one": "2.0", "two": "1.0"}
    assert added(lock(["pip: [one, two]"], pins=old, upgrades=["two"])) == {
        "one": "1.0",
        "two": "2.0",
    }


def test_an_earlier_steps_bound_holds_in_a_later_step(lock, index):
    for version in ("1.0", "2.0"):
        index.wheel("core", version)
        index.wheel("plugin", version, [f"core>={version}"])
    assert added(lock(["pip: core<2", "pip: plugin"])) == {"core": "1.0", "plugin": "1.0"}
    assert added(lock(["pip: core<2", "pip: core>=2"])) == {"core": "2.0"}


@pytest.mark.parametrize(
    ("platform", "machine"), [("linux/amd64", "x86_64"), ("linux/arm64", "aarch64")]
)
def test_wheels_are_for_the_bases_python_glibc_and_platform(lock, index, platform, machine):
    for python in ("cp310", "cp311"):
        for tag in ("2_17_x86_64", "2_17_aarch64", "2_39_x86_64", "2_39_aarch64"):
            index.wheel("fast", "1.0", tag=f"{python}-{python}-manylinux_{tag}")
    [section] = lock(["pip: [fast, 'absent; python_version >= \"3.11\"']"], platform=platform)
    assert [p.origin.file for p in section.added] == [
        f"fast-1.0-cp310-cp310-manylinux_2_17_{machine}.whl"
    ]


def test_a_pin_keeps_its_version_and_not_its_wheel_on_another_platform(lock, index):
    for machine in ("x86_64", "aarch64"):
        index.wheel("fast", "1.0", tag=f"py3-none-manylinux_2_17_{machine}")
    old = lock(["pip: fast"])
    index.wheel("fast", "2.0")
    [section] = lock(["pip: fast"], pins=old, platform="linux/arm64")
    assert section.added[0].origin.file == "fast-1.0-py3-none-manylinux_2_17_aarch64.whl"


def test_a_dependency_cannot_read_the_hosts_variables(lock, index, monkeypatch):
    monkeypatch.setenv("PRIVATE", "private-value")
    nosy = write_wheel(index.folder, "nosy", "1.0", [f"x @ {index.address}/${{PRIVATE}}/x.whl"])
    assert "only a spec may read variables" in refusal(lock, [f"pip: {index.url_of(nosy)}"])
    assert "private-value" not in str(index.requests)


def test_requirements_files_with_extras_constraints_and_hashes(lock, kiln, index):
    wheel = index.wheel("kit", "1.0", ["helper; extra == 'all'"], extras=["all"])
    for version in ("1.0", "2.0"):
        index.wheel("helper", version)
    kiln.write("images/app/deps/limits.txt", "helper<2  # a comment\n")
    text = "\ufeff-c limits.txt\r\n\r\nkit[all]==1.0 \\\r\n  --hash=sha256:{}\r\n"
    kiln.write("images/app/deps/all.txt", text.format(sha256(wheel)).encode())
    assert added(lock(["pip: -r deps/all.txt"])) == {"helper": "1.0", "kit": "1.0"}
    kiln.write("images/app/deps/all.txt", text.format("0" * 64).encode())
    assert "deps/all.txt:3: kit-1.0" in refusal(lock, ["pip: -r deps/all.txt"], kind=Failed)


def test_wheels_by_url_and_path_with_a_dependency_by_url(lock, kiln, index):
    deep = write_wheel(index.folder, "deep", "3.0", ["sympy"])
    far = write_wheel(index.folder, "far", "1.0", [f"deep @ {index.url_of(deep)}"])
    write_wheel(kiln.root / "images/app/wheels", "near", "2.0")
    [section] = lock([f"pip: ['{index.url_of(far)}', wheels/near-2.0-py3-none-any.whl]"])
    assert {p.name: p.origin.kind for p in section.added} == {
        "deep": "url",
        "far": "url",
        "near": "path",
    }
    assert section.relies_on == {"sympy": "1.12"}


def test_a_wheel_for_another_python_is_refused(lock, kiln):
    wheel = write_wheel(kiln.root / "images/app", "near", "2.0", tag="cp312-cp312-linux_x86_64")
    assert "does not run on Python 3.10.12" in refusal(lock, [f"pip: {wheel.name}"])


def test_an_unknown_package_is_named(lock):
    assert "image.yaml:4: no-such cannot be resolved" in refusal(lock, ["pip: no-such"])


def test_wrong_credentials_are_not_shown(lock, tmp_path, monkeypatch):
    with serve_index(tmp_path / "private") as private:
        private.login = "ci:right-password"
        private.wheel("secret", "1.0")
        step = f"{{pip: secret, indexes: '{private.url.replace('//', '//ci:${TOKEN}@')}'}}"
        assert "needs the variable TOKEN" in refusal(lock, [step])
        monkeypatch.setenv("TOKEN", "wrong-password")
        assert "wrong-password" not in refusal(lock, [step], kind=Unavailable)
        monkeypatch.setenv("TOKEN", "right-password")
        assert added(lock([step])) == {"secret": "1.0"}
