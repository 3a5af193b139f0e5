"""The `slurm` section of torchkiln.yaml."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, PositiveInt

from torchkiln.launch.site import Name, SiteSettings
from torchkiln.parsing.validation import problem
from torchkiln.parsing.values import Command, Text, matching

_OWN_OPTIONS = (
    "array|chdir|clusters|error|job-name|nodes|ntasks|ntasks-per-node|output|time|wait|wrap"
)


def _sbatch_option(value: str) -> str:
    if not (re.fullmatch(r"--[a-z][a-z-]*(=.*)?", value) and value.isprintable()):
        raise problem(f"{value[:200]!r} is not one option", "Write --name or --name=value.")
    if re.fullmatch(f"--({_OWN_OPTIONS})", name := value.partition("=")[0]):
        raise problem(f"{name} is set by torchkiln, or would hide the job from it", "Remove it.")
    return value


Options = Annotated[
    list[Annotated[Text, AfterValidator(_sbatch_option)]],
    BeforeValidator(lambda value: value.split() if isinstance(value, str) else value),
]


class SlurmSite(SiteSettings):
    partition: Name | None = None
    account: Name | None = None
    qos: Name | None = None
    gpu_type: (
        Annotated[Text, matching(r"[\w.-]+", "a type of GPU", "See `sinfo -o %G`.")] | None
    ) = None
    options: Options = []
    runtime: Literal["apptainer", "pyxis"] = "apptainer"
    runtime_flags: Command = []
    setup: Text = ""
    folder: Text | None = None
    image_cache: Text | None = None
    scratch: Text | None = None
    start_seconds: PositiveInt | None = None

    @property
    def sbatch_options(self) -> list[str]:
        named = {"partition": self.partition, "account": self.account, "qos": self.qos}
        return [f"--{name}={value}" for name, value in named.items() if value] + self.options
