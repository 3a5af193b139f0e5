"""Jinja, set up the same way for all templates."""

from typing import Any

import jinja2

from torchkiln import bundled


def templates_in(folder: str = "", **options: Any) -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(bundled.TEMPLATES / folder),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
        **options,
    )
