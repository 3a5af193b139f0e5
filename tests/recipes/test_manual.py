"""The manual keeps up with the code, and its example runs."""

import re
from dataclasses import fields
from pathlib import Path

from recipes.cli.train import config
from recipes.doctor.judge import JUDGES
from recipes.suite import catalog
from recipes.training.precision import PRECISIONS
from recipes.training.strategies import STRATEGIES

DOCS = Path(__file__).parents[2] / "docs"


def first_column(page):
    cells = re.findall(r"^\| (.*?) \|", (DOCS / page).read_text(), re.MULTILINE)
    return set(re.findall("`(.*?)`", " ".join(cells)))


def test_every_recipe_is_in_the_table():
    assert {recipe.name for recipe in catalog.discover()} <= first_column("recipes.md")


def test_every_finding_is_in_the_table():
    assert set(JUDGES) <= first_column("doctor.md")


def test_every_option_and_strategy_is_in_a_table():
    options = {config.flag(option.name) for option in fields(config.Config)}

    assert options | set(STRATEGIES) <= first_column("training.md")


def test_every_precision_can_be_asked_for():
    assert set(config.PRECISION_NAMES) == set(PRECISIONS)


def test_the_example_recipe_passes(cli, tmp_path):
    (example,) = re.findall("```python\n(.*?)```", (DOCS / "recipes.md").read_text(), re.DOTALL)
    (tmp_path / "our_shape.py").write_text(example)

    done = cli("run", "our-shape", env={"KILN_RECIPES_PATH": tmp_path})

    assert done.returncode == 0, done.stdout + done.stderr
