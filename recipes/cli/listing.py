"""`recipes list`: every recipe and what it needs."""

import argparse
import json

from ..suite import catalog


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def list_recipes(arguments: argparse.Namespace) -> int:
    recipes = catalog.discover()
    if arguments.json:
        print(json.dumps([recipe.as_json() for recipe in recipes], indent=2))
        return 0
    width = max(len(recipe.name) for recipe in recipes)
    for recipe in recipes:
        needs = f" (needs {recipe.needs})" if str(recipe.needs) else ""
        print(f"{recipe.name:{width}}  {recipe.fault or recipe.summary}{needs}")
    return 0
