"""Requirements as pip reads them: nothing in a line is dropped, and what cannot be kept is refused."""

import hashlib

import pytest

from tests.support.locking import added, refusal
from tests.support.packages import source_files, write_files
from tests.support.specs import variant_of
from torchkiln.errors import BadInput, Failed


@pytest.fixture
def read(kiln):
    def read(text, name="requirements.txt", step=None):
        kiln.write(f"images/app/{name}", text.encode())
        spec = f"base: cpu\nsteps:\n  - pip: {step or '-r ' + name}"
        return variant_of(kiln.root, spec).steps[0].request

    return read


@pytest.mark.parametrize(
    "line",
    [
        "--extra-index-url https://a.test/simple one two",
        "one --extra-index-url=https://a.test/simple two",
        "--pre one --extra-index 'https://a.test/simple' --trusted-host a.test two",
    ],
)
@pytest.mark.parametrize("is_typed", [True, False])
def test_a_package_beside_an_option_is_installed(read, line, is_typed):
    request = read(line, step=line if is_typed else None)
    assert [each.name for each in request.wanted] == ["one", "two"]
    assert request.extra_indexes == ["https://a.test/simple"]


def test_an_index_on_one_line_of_a_file_does_not_replace_the_main_one(read):
    request = read("one --index-url https://a.test/simple\ntwo")
    assert (request.index, request.extra_indexes) == (None, ["https://a.test/simple"])


@pytest.mark.parametrize("name", ["requirements.txt", "requirements/dev.txt"])
@pytest.mark.parametrize(
    "line", ["-e .[fast]", "--editable=.[fast]", ".[fast]", "-e file:.#egg=ours[fast]"]
)
def test_a_file_names_its_own_project_as_pip_would_from_the_top(read, kiln, name, line):
    kiln.write("images/app/ours/setup.py", "")
    [wanted] = read(line, f"ours/{name}").wanted
    assert (wanted.address, wanted.extras) == ("images/app/ours", {"fast"})


def test_padding_and_options_that_concern_only_pip_change_nothing(read):
    request = read(f"--use-feature=truststore\none{' ' * 50_000}>= 1{' ' * 50_000}# why\n")
    assert [(each.name, each.specifier) for each in request.wanted] == [("one", ">=1")]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("environment.yaml", "name: a\ndependencies:\n  - python=3.10\n  - pip:\n    - x", "conda"),
        ("pyproject.toml", "[project]\nname = 'a'", "Write `pip: {project: .}`"),
        ("a.txt", "-r https://a.test/b.txt", "Put a copy"),
        ("a.txt", "one --user", "--user not recognized"),
        ("a.txt", "--hash=sha256:abc", "is for one requirement"),
        ("a.txt", "one --hash=md5:abc", "is not a hash"),
        ("a.txt", "one\n" * 10_001, "limit of 10,000 lines"),
        ("a.txt", "one " * 2_000, "limit of 4,000 characters"),
        ("a.txt", "one \\\n" * 30_000, "limit of 100,000 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_what_cannot_be_kept_gets_one_error(read, name, text, words):
    with pytest.raises(BadInput) as error:
        read(text, name)
    assert words in str(error.value)
    assert "\n\n" not in str(error.value)


def test_an_upstream_file_with_its_own_project_locks(lock, kiln, index):
    index.wheel("helper", "1.0")
    files = source_files("ours", "1.0", ["sympy"]) | {"requirements.txt": "helper\n-e .\n"}
    write_files(kiln.root / "images/app/ours", files)
    assert added(lock(["pip: -r ours/requirements.txt"])) == {"helper": "1.0", "ours": "1.0"}


@pytest.mark.parametrize(
    ("options", "file"),
    [
        ("", "lib-2.0.tar.gz"),
        ("--prefer-binary", "lib-1.0-py3-none-any.whl"),
        ("lib<2 --no-binary lib", "lib-1.0.tar.gz"),
        ("lib<2 --no-binary :all: --only-binary lib", "lib-1.0-py3-none-any.whl"),
        ("lib<2 --no-binary :all: --no-binary :none:", "lib-1.0-py3-none-any.whl"),
        ("lib<2 --config-settings fast=yes", "lib-1.0.tar.gz"),
    ],
)
def test_pips_options_choose_the_file(lock, index, options, file):
    index.wheel("lib", "1.0"), index.sdist("lib", "1.0"), index.sdist("lib", "2.0")
    [section] = lock([f"pip: [lib, '{options or 'sympy'}']"])
    assert [each.origin.file for each in section.added] == [file]


def test_no_index_takes_only_what_the_links_have(lock, index):
    index.wheel("near", "1.0"), index.wheel("far", "1.0")
    options = f"--no-index -f {index.url}/near/"
    assert added(lock([f"pip: near {options}"])) == {"near": "1.0"}
    assert "No index has a package named far" in refusal(lock, [f"pip: far {options}"])


def test_hashes_are_required_when_the_file_says_so(lock, index):
    digest = hashlib.sha512(index.wheel("top", "1.0", ["below"]).read_bytes()).hexdigest()
    index.wheel("below", "1.0")
    assert "top" in added(lock([f"pip: top --hash=sha512:{digest}"]))
    assert "not listed here" in refusal(lock, [f"pip: top --hash=sha512:{'0' * 128}"], kind=Failed)
    message = refusal(lock, [f"pip: top --hash=sha512:{digest} --require-hashes"])
    assert "needs below, for which it lists no hash" in message
