"""The `env` step."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Discriminator, Field, Tag, field_validator

from torchkiln.parsing.validation import Strict, problem
from torchkiln.parsing.values import (
    ONE_OR_MANY,
    SCALAR_OR_LIST,
    Text,
    TextOrEmpty,
    Texts,
    VariableName,
    matching,
)
from torchkiln.spec.steps.step import Step

Entries = Annotated[
    list[Annotated[Text, matching("(?s).+", "an entry", "Remove the empty one.")]],
    ONE_OR_MANY,
    SCALAR_OR_LIST,
]


class Extension(Strict):
    prepend: Entries = []
    """Entries to put before the present value."""
    append: Entries = []
    """Entries to put after the present value."""
    separator: Annotated[Text, matching("[:;, ]", "a separator", "Use : ; , or a space.")] = ":"

    def applied_to(self, present: str) -> str:
        return self.separator.join([*self.prepend, *([present] if present else []), *self.append])


EnvValue = Annotated[
    Annotated[TextOrEmpty, Tag("<text>")] | Annotated[Extension, Tag("<extension>")],
    Discriminator(lambda value: "<extension>" if isinstance(value, dict | Extension) else "<text>"),
]


def _assignments(value: Any) -> Any:
    """Accept Compose's `[NAME=value]` beside a mapping."""
    items = [value] if isinstance(value, str) else value
    if isinstance(items, list) and all(isinstance(item, str) and "=" in item for item in items):
        return dict(item.split("=", 1) for item in items)
    return value


class EnvStep(Step):
    kind: ClassVar[str] = "env"
    makes_layer: ClassVar[bool] = False
    env: Annotated[
        dict[VariableName, EnvValue],
        Field(min_length=1),
        BeforeValidator(_assignments, json_schema_input_type=dict[str, EnvValue] | Texts),
    ]
    """Variables for later steps and for the image. `$` is plain text."""

    @field_validator("env")
    @classmethod
    def _no_self_reference(cls, env: dict[str, str | Extension]) -> dict[str, str | Extension]:
        """Taken as text, `PATH: /opt/bin:$PATH` would quietly lose the base's entries."""
        for name, value in env.items():
            if isinstance(value, str) and re.search(rf"\$\{{?{name}\b", value):
                cause = f"`$` is plain text here, so this would not extend {name}"
                raise problem(cause, f"Write `{name}: {{prepend: ...}}` or `append`.", key=name)
        return env

    def variables(self, before: Mapping[str, str]) -> dict[str, str]:
        return {
            name: value if isinstance(value, str) else value.applied_to(before.get(name, ""))
            for name, value in self.env.items()
        }

    def texts(self) -> list[str]:
        parts = ([v] if isinstance(v, str) else v.prepend + v.append for v in self.env.values())
        return [text for part in parts for text in part]
