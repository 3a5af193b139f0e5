"""The `run` step."""

import shlex
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator

from torchkiln.parsing.validation import problem
from torchkiln.parsing.values import (
    SCALAR_OR_LIST,
    WORDS,
    Text,
    VariableName,
    Variables,
    matching,
)
from torchkiln.spec.steps.step import Step

Secrets = Annotated[list[VariableName], WORDS, SCALAR_OR_LIST]


def _script(value: Any) -> Any:
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        if len(value) > 1 and not any(" " in line for line in value):
            fix = f"Write it as one line: {shlex.join(value)}"
            raise problem("A list under `run` holds one command per item, not arguments", fix)
        return "\n".join(value)
    return value


class RunStep(Step):
    kind: ClassVar[str] = "run"
    runs_commands: ClassVar[bool] = True
    run: Annotated[
        Text,
        BeforeValidator(_script),
        matching(r"(?s).*\S.*", "a command", "Write one, or remove the step."),
        SCALAR_OR_LIST,
    ]
    """A bash command or script, run as root."""
    env: Variables = {}
    """Variables for this step alone."""
    secrets: Secrets = []
    """Variables of the host that this step sees, and that reach no layer or log."""

    @property
    def title(self) -> str:
        first, *more = self.run.strip().splitlines()
        return f"The step `run: {first[:60]}{' ...' if more or first[60:] else ''}`"

    def secret_names(self) -> list[str]:
        return self.secrets
