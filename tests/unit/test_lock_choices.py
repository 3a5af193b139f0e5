"""What `lock` chooses among versions, builds and indexes, and what it says of that."""

import pytest

from tests.support.locking import BASE, TORCH, added, refusal
from tests.support.packages import sha256
from torchkiln.errors import Unavailable
from torchkiln.formats.inventory import Distribution
from torchkiln.lock.index_client import IndexClient

NATIVE = "py3-none-manylinux_2_28_x86_64"
CUDA_FILES = {"torch/lib/libtorch_cpu.so": "", "torch/lib/libtorch_cuda.so": ""}
CUDA = {
    "torch": Distribution(version="2.14.1", libraries=["libtorch_cpu.so", "libtorch_cuda.so"]),
    "nvidia-nccl-cu13": Distribution(version="2.30.7"),
}
NGC = {
    "torch": Distribution(version=TORCH, requires=["pytorch-triton"]),
    "pytorch-triton": Distribution(version="3.3.0+git96316ce5.nvinternal"),
}


def held(sections):
    return {each.name: each for section in sections for each in section.held_back}


def test_the_newest_version_gives_no_warning(lock, index, capsys):
    for version in ("1.0", "2.0", "3.0rc1"):
        index.wheel("trainer", version)
    [section] = lock(["pip: Trainer"])
    assert (section.asked, section.held_back) == (["trainer"], [])
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("asked", ["server", "trainer[serve]"])
def test_a_held_back_package_names_the_conflict_and_the_fix(lock, index, capsys, asked):
    index.wheel("server", "0.2", ["torch>=2"])
    index.wheel("server", "0.35", ["torch==2.3.1"])
    index.wheel("trainer", "0.2", ["server; extra == 'serve'"], extras=["serve"])
    index.wheel("trainer", "0.35", ["server>=0.3; extra == 'serve'"], extras=["serve"])
    name = asked.partition("[")[0]
    [section] = lock([f"pip: {asked}"])
    assert [(conflict.name, conflict.newest) for conflict in section.conflicts] == [(name, "0.35")]
    warning = capsys.readouterr().err
    assert warning.startswith(
        f"images/app/image.yaml:4: {name} 0.2 was chosen, and the newest is 0.35. "
        f"{asked}==0.35 needs torch==2.3.1, but the base ships torch {TORCH}."
    )
    assert "`replace: [torch]`" in warning
    assert f"`{name}<=0.2`" in warning
    assert lock([f"pip: '{asked}<=0.2'"])[0].conflicts == []


def test_a_package_is_still_held_back_when_the_lock_is_renewed(lock, index):
    index.wheel("server", "0.2")
    index.wheel("server", "0.35", ["torch==2.3.1"])
    assert lock(["pip: server sympy"], pins=lock(["pip: server"]))[0].conflicts[0].name == "server"


@pytest.mark.parametrize("marker", ["", "; extra == 'all'"])
def test_a_conflict_within_the_step_names_the_other_package(lock, index, marker):
    for version in ("1.0", "2.0"):
        index.wheel("core", version)
        index.wheel("sdk", version, [f"core=={version}"])
    index.wheel("store", "1.0", [f"core<2{marker}"], extras=["all"])
    [conflict] = lock(["pip: [sdk, 'store[all]']"])[0].conflicts
    assert conflict.reason == "sdk==2.0 needs core==2.0, but store 1.0 needs core<2."
    assert "`sdk>=2.0`" not in conflict.fix

    index.wheel("store", "0.9", extras=["all"])
    [conflict] = lock(["pip: ['store[all]', sdk]"])[0].conflicts
    assert conflict.reason.startswith("store 1.0 needs core<2, and sdk 2.0 takes core 2.0")
    assert "`sdk>=2.0`" in conflict.fix
    assert added(lock(["pip: ['store[all]', sdk>=2.0]"]))["sdk"] == "2.0"


def test_advice_names_the_pin_that_holds_a_package_back(lock, index):
    for version in ("1.0", "2.0"):
        index.wheel("core", version)
        index.wheel("vision", version, [f"core=={version}"])
    [conflict] = lock(["pip: core==1.0", "pip: vision"])[1].conflicts
    assert conflict.reason == (
        "vision==2.0 needs core==2.0, but images/app/image.yaml:4 asks for core==1.0."
    )
    assert "Ask for `vision>=" not in conflict.fix


def test_an_installed_package_is_not_taken_down_for_the_newest_of_another(lock, index):
    index.wheel("hub", "2.0")
    index.wheel("data", "4.1", ["hub"])
    index.wheel("models", "5.0", ["hub"]), index.wheel("models", "6.0", ["hub>=2"])
    installed = {
        "hub": Distribution(version="1.0"),
        "data": Distribution(version="4.7", requires=["hub<2"]),
    }
    assert added(lock(["pip: [models, data]"], installed=installed)) == {"models": "5.0"}
    assert added(lock(["pip: [models>=6, data]"], installed=installed))["data"] == "4.1"


def test_a_conflict_leaves_no_address_in_the_lock(lock, index, other):
    index.wheel("trainer", "1.0")
    index.wheel("trainer", "2.0", ["inner>1"])
    index.wheel("inner", "2.0"), other.wheel("inner", "1.0")
    [section] = lock([f"{{pip: trainer, indexes: '{other.url}'}}"])
    assert "inner may come only from its own index" in section.conflicts[0].reason
    assert "://" not in section.model_dump_json()


def test_a_package_is_not_held_back_for_the_sake_of_a_dependency(lock, index):
    index.wheel("first", "1.0", ["core"])
    for version in ("1.0", "2.0"):
        index.wheel("core", version)
    index.wheel("middle", "1.0", ["core<2"])
    index.wheel("second", "1.0")
    index.wheel("second", "2.0", ["middle"])
    assert added(lock(["pip: [first, second]"]))["second"] == "2.0"


def test_where_the_newest_cannot_be_had_the_next_best_is_taken(lock, index):
    index.wheel("first", "1.0", ["core"])
    index.wheel("core", "1.0"), index.wheel("core", "2.0")
    index.wheel("middle", "1.0", ["core<2"])
    index.wheel("second", "1"), index.wheel("second", "6", ["nowhere"])
    for version in "2345":
        index.wheel("second", version, ["middle"])
    assert added(lock(["pip: [first, second]"]))["second"] == "5"


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        ("pip: tool<2", "The spec asks for tool<2."),
        ("pip: sympy", "It is installed already."),
        ("pip: native", "No newer one is built for this image (Python 3.10.12)."),
    ],
)
def test_what_is_no_conflict_is_noted_without_a_warning(lock, index, capsys, step, reason):
    for version, tag in (("1.0", "py3-none-any"), ("2.0", "cp312-cp312-manylinux_2_17_x86_64")):
        index.wheel("tool", version)
        index.wheel("native", version, tag=tag)
    assert [(each.reason, each.fix) for each in lock([step])[0].held_back] == [(reason, None)]
    assert capsys.readouterr().err == ""


def test_a_kept_pin_is_not_a_conflict(lock, index):
    index.wheel("tool", "1.0")
    old = lock(["pip: tool"])
    index.wheel("tool", "2.0")
    note = held(lock(["pip: tool"], pins=old))["tool"]
    assert (note.newest, note.fix) == ("2.0", None)
    assert "The lock keeps tool" in note.reason


def test_a_moved_package_of_the_base_says_what_holds_it(lock, index):
    index.wheel("sympy", "1.13")
    index.wheel("solver", "1.0", ["sympy>1.12,<1.14"])
    note = held(lock(["pip: solver"]))["sympy"]
    assert (note.newest, note.reason, note.fix) == (
        "1.14",
        "solver 1.0 needs sympy<1.14,>1.12.",
        None,
    )


def test_an_extra_that_does_not_exist_is_announced(lock, index, capsys):
    index.wheel("kit", "1.0", extras=["all_parts"])
    lock(["pip: 'kit[All-Parts,absent]'"])
    [warning] = capsys.readouterr().err.splitlines()
    assert "kit 1.0 has no extra `absent`" in warning


@pytest.mark.parametrize("native_is_first", [True, False])
def test_the_best_wheel_of_all_indexes_is_taken(lock, index, other, native_is_first):
    native, pure = (index, other) if native_is_first else (other, index)
    wheel = native.wheel("sound", "1.0", tag=NATIVE)
    pure.wheel("sound", "1.0")
    native.wheel("sound", "0.1"), pure.wheel("sound", "0.1")  # one mirrors the other
    pure.wheel("player", "1.0", ["sound"])
    [section] = lock([f"{{pip: player, indexes: '{other.url}'}}"])
    assert section.added[1].origin.sha256 == sha256(wheel)


@pytest.mark.parametrize("wheel_is_first", [True, False])
def test_a_wheel_on_one_index_beats_what_does_not_run_on_another(
    lock, index, other, wheel_is_first
):
    one, two = (index, other) if wheel_is_first else (other, index)
    wheel = one.wheel("sound", "2.0", tag=NATIVE)
    one.wheel("sound", "1.0"), two.wheel("sound", "1.0")  # one mirrors the other
    two.wheel("sound", "2.0", tag="py3-none-win_amd64")
    two.sdist("sound", "2.0")
    [section] = lock([f"{{pip: sound, indexes: '{other.url}'}}"])
    assert section.added[0].origin.file == wheel.name


def test_the_upper_bound_of_requires_python_holds(lock, index):
    index.wheel("tool", "1.0", python=">=3.8")
    index.wheel("tool", "2.0", python=">=3.8,<3.10")
    [section] = lock(["pip: tool"])
    assert added([section]) == {"tool": "1.0"}
    assert "is for Python >=3.8,<3.10" in section.held_back[0].reason
    assert "and the base has 3.10.12" in refusal(lock, ["pip: tool==2.0"])


@pytest.fixture
def private(index, other):
    """It asks for a login for `inner` alone, which the public index has a namesake of."""
    other.login, other.guarded = "ci:pass/word@1", "/simple/inner"
    index.wheel("outer", "1.0", ["inner"])
    index.wheel("inner", "1.0", code="PUBLIC = True")
    return other


@pytest.mark.parametrize("asked", ["inner", "outer", "sympy, inner"])
def test_a_refused_login_never_yields_the_public_namesake(lock, private, asked):
    private.wheel("inner", "2.0")
    message = refusal(lock, [f"{{pip: [{asked}], indexes: '{private.url}'}}"], kind=Unavailable)
    assert "refuses the login with HTTP 401" in message


@pytest.mark.parametrize("asked", ["inner", "outer"])
def test_a_login_from_the_keyring_reaches_uv(lock, private, monkeypatch, asked):
    wheel = private.wheel("inner", "2.0")
    monkeypatch.setattr("unearth.auth.get_keyring_auth", lambda *_: ("ci", "pass/word@1"))
    [section] = lock([f"{{pip: {asked}, indexes: '{private.url}'}}"])
    assert section.added[0].origin.sha256 == sha256(wheel)


def test_only_a_parents_replace_is_announced(lock, capsys):
    lock(["pip: torch==2.3.1"], parent="replace: torch")
    assert "which only the `replace` of top allows" in capsys.readouterr().err
    lock(["pip: torch==2.3.1"], parent="replace: torch", top="replace: torch")
    assert "only the `replace`" not in capsys.readouterr().err


@pytest.mark.parametrize("steps", [["pip: torch<2.14"], ["uninstall: torch", "pip: torch<2.14"]])
@pytest.mark.parametrize("allowed", [{"parent": "replace: torch"}, {"top": "replace: torch"}])
def test_a_cuda_torch_gives_way_to_a_cuda_build(lock, index, steps, allowed):
    index.wheel("torch", "2.13.0", files=CUDA_FILES)
    index.wheel("torch", "2.13.0+cpu")
    assert added(lock(steps, installed=CUDA, **allowed)) == {"torch": "2.13.0"}


@pytest.mark.parametrize("version", ["2.13.0+cpu", "2.13.0"])
def test_a_cpu_build_cannot_replace_a_cuda_torch(lock, index, version):
    index.wheel("torch", version, files={"torch/lib/libtorch_cpu.so": ""})
    message = refusal(lock, ["pip: ['torch>2.4,<2.14']"], installed=CUDA, parent="replace: torch")
    assert f"would install torch {version}, which is built without CUDA" in message


def test_a_step_may_ask_for_a_cpu_torch_and_is_warned(lock, index, capsys):
    index.wheel("torch", "2.13.0+cpu")
    sections = lock(["pip: torch==2.13.0+cpu"], installed=CUDA, top="replace: torch")
    assert added(sections) == {"torch": "2.13.0+cpu"}
    assert "this image can use no GPU" in capsys.readouterr().err


def test_a_cuda_image_takes_no_cpu_build_of_another_package_either(lock, index):
    for version in ("0.29.1", "0.29.1+cpu"):
        index.wheel("torchvision", version, ["torch"])
    [section] = lock(["pip: torchvision"], installed=CUDA)
    assert (added([section]), section.held_back) == ({"torchvision": "0.29.1"}, [])
    without = {"torch": BASE["torch"]}
    assert added(lock(["pip: torchvision"], installed=without)) == {"torchvision": "0.29.1+cpu"}


def test_a_wheel_that_overwrites_the_bases_nccl_is_announced(lock, index, capsys):
    index.wheel("nvidia-nccl-cu12", "2.32")
    index.wheel("boost", "1.0", ["nvidia-nccl-cu12"])
    lock(["pip: boost"], installed=CUDA)
    assert (
        "nvidia-nccl-cu12, which overwrites the base's nvidia-nccl-cu13" in capsys.readouterr().err
    )


def test_ngcs_triton_counts_as_triton(lock, index):
    index.wheel("triton", "3.8.0")
    index.wheel("kernels", "1.0", ["triton>=3"])
    [section] = lock(["pip: [kernels, triton]"], installed=NGC)
    assert added([section]) == {"kernels": "1.0"}
    assert section.relies_on == {"pytorch-triton": NGC["pytorch-triton"].version}


@pytest.mark.parametrize("asked", ["kernels", "triton>=3.5"])
def test_ngcs_triton_is_replaced_only_if_the_spec_allows_it(lock, index, asked):
    index.wheel("triton", "3.8.0")
    index.wheel("kernels", "1.0", ["triton>=3.5"])
    assert "but the base ships pytorch-triton 3.3.0" in refusal(
        lock, [f"pip: {asked}"], installed=NGC
    )
    for name in ("triton", "pytorch-triton"):
        [section] = lock([f"pip: {asked}"], installed=NGC, top=f"replace: {name}")
        assert (added([section])["triton"], section.removed) == ("3.8.0", ["pytorch-triton"])


def test_no_index_is_searched_for_a_dependency_whose_wheel_is_locked(lock, index, monkeypatch):
    index.wheel("top", "1.0", ["below"])
    index.wheel("below", "1.0")
    index.wheel("more", "1.0")
    pins, searched, links = lock(["pip: top"]), set(), IndexClient.links
    monkeypatch.setattr(IndexClient, "links", lambda *a: searched.add(a[1]) or links(*a))

    sections = lock(["pip: top more"], pins=pins)

    assert added(sections) == {"top": "1.0", "below": "1.0", "more": "1.0"}
    assert searched == {"top", "more"}
