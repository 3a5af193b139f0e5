"""Which lines of a package count as writing into its own folder."""

import pytest

from torchkiln.inside.probes.first_use import changes_in

HEAD = "import os\nHERE = os.path.dirname(os.path.abspath(__file__))\nDEBUG = False\ndef f(out):\n"


def found(folder, body):
    (file := folder / "module.py").write_text(f"{HEAD} {body}\n")
    return list(changes_in(file))


@pytest.mark.parametrize(
    "body",
    [
        "open(os.path.join(HERE, 'table.json'), 'w')",
        "open(f'{HERE}/cache.bin', mode='ab')",
        "(Path(__file__).resolve().parents[1] / 'weights').mkdir()",
        "Path(__file__).with_name('stamp').open('x')",
        "Path(HERE, 'version').write_text(out)",
        "weights = HERE + '/weights'; os.makedirs(weights)",
        "urllib.request.urlretrieve(out, os.path.join(HERE, 'model.onnx'))",
        "os.makedirs(os.path.join(os.path.dirname(scores.__file__), 'stats'))",
        "archive.extractall(HERE)",
        "tempfile.NamedTemporaryFile(dir=HERE)",
        "hf_hub_download(out, local_dir=HERE)",
    ],
)
def test_a_write_is_named_with_its_line(tmp_path, body):
    assert found(tmp_path, body) == [(5, "writes")]


def test_a_write_whose_failure_is_raised_again_is_named(tmp_path):
    body = "try: os.mkdir(HERE + '/a')\n except OSError: raise RuntimeError"
    assert found(tmp_path, body) == [(5, "writes")]


@pytest.mark.parametrize(
    "body",
    [
        "open(os.path.join(HERE, 'table.json'))",
        "open(os.path.join(HERE, 'a'), 'rb')",
        "shutil.copy(os.path.join(HERE, 'default.yaml'), out)",
        "(Path(out) / Path(__file__).name).write_text('')",
        "os.makedirs(os.environ.get('MODELS', HERE))",
        "try: os.mkdir(HERE + '/a')\n except OSError: pass",
        "if DEBUG: open(HERE + '/log', 'a')",
        "open(HERE + '/table.py', 'w')\nif __name__ == '__main__': f('')",
    ],
)
def test_what_a_job_survives_is_not(tmp_path, body):
    assert found(tmp_path, body) == []


@pytest.mark.parametrize(
    ("folder", "module", "is_named"),
    [
        ("commands", "argparse", False),
        ("cli", "typer", False),
        ("models", "argparse", True),
        ("commands", "json", True),
    ],
)
def test_only_a_subcommand_may_write(tmp_path, folder, module, is_named):
    (tmp_path / folder).mkdir()
    body = f"open(HERE + '/new_model.py', 'w')\nimport {module}"
    assert bool(found(tmp_path / folder, body)) is is_named
