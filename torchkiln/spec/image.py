"""image.yaml, as it is written."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from torchkiln.formats.levels import Level
from torchkiln.parsing.validation import Strict, problem
from torchkiln.parsing.values import (
    ONE_OR_MANY,
    SCALAR_OR_LIST,
    WORDS,
    Command,
    Expandable,
    ExpandableVariables,
    ImageReference,
    PathInImage,
    Platform,
    Size,
    Text,
    User,
    VariantName,
    Words,
    matching,
)
from torchkiln.spec.certification import Modules, SpeedSpec, Waivers
from torchkiln.spec.steps import AnyStep
from torchkiln.spec.steps.run import Secrets
from torchkiln.spec.steps.uninstall import NamePatterns

LabelName = Annotated[
    str,
    matching(
        r"[A-Za-z0-9][A-Za-z0-9._/-]{0,255}",
        "a name that a label can have",
        "Use letters, digits and . _ / -.",
    ),
]
Volume = Annotated[
    Text,
    matching(
        r"(/[\w.@+-]+)+/?", "a plain path", "Start it with /. Use letters, digits and . _ - @ +."
    ),
]


def _port(value: str) -> str:
    found = re.fullmatch(r"([0-9]{1,5})(/tcp|/udp)?", value)
    if not (found and 0 < int(found[1]) < 2**16):
        raise problem(f"{value[:200]!r} is not a port", "Write it as in 8888, or 53/udp.")
    return f"{int(found[1])}{found[2] or '/tcp'}"


Port = Annotated[Text, AfterValidator(_port)]


class Adoption(Strict):
    file: Text
    """The Dockerfile, relative to the image's folder."""
    context: Text = "."
    """Its build context, relative to the image's folder."""
    target: Text | None = None
    """The stage to build."""
    secrets: Secrets = []
    """Variables of the host, offered to `RUN --mount=type=secret,id=NAME`."""


class VariantSpec(Strict):
    base: ImageReference | None = None
    """An image reference, or a built-in base: `cpu` or `cuda`."""
    platform: Platform | None = None
    """linux/amd64 or linux/arm64; by default the engine's."""
    alias: VariantName | None = None
    """A tag to share with variants of other platforms. It names an index of their releases."""
    certify: Level | None = None
    """The minimum level at which the image may be published."""
    args: ExpandableVariables = {}
    """Build arguments: variables that steps see and the image does not keep."""
    imports: Modules = []
    """Modules that must import."""
    waivers: Waivers = []
    """Checks whose failure is excused, each with a reason and an end date."""
    max_size: Size | None = None
    """The most that the image may hold unpacked, with its base, as in 25GB."""
    speed: SpeedSpec = SpeedSpec()
    """How much slower than the last release it may be, and the minimums that it must reach."""


def _variants(value: Any) -> Any:
    names = value.replace(",", " ").split() if isinstance(value, str) else value
    if isinstance(names, list) and all(isinstance(name, str) for name in names):
        return dict.fromkeys(names)
    return value


def _distinct_files(variants: dict[str, VariantSpec]) -> dict[str, VariantSpec]:
    if len({name.lower() for name in variants}) < len(variants):
        raise problem("Two variants differ only in case, so their locks may clash", "Rename one.")
    return variants


class ImageSpec(VariantSpec):
    """An image that torchkiln builds, certifies and publishes."""

    description: Text = ""
    parent: Text | None = None
    """Another image of this workspace, whose variants, steps and checks this one takes."""
    dockerfile: (
        Annotated[
            Adoption,
            BeforeValidator(
                lambda value: {"file": value} if isinstance(value, str) else value,
                json_schema_input_type=str | Adoption,
            ),
        ]
        | None
    ) = None
    """An existing Dockerfile, built as it is and used as the base."""
    variants: Annotated[
        dict[VariantName, VariantSpec],
        BeforeValidator(_variants, json_schema_input_type=dict[str, VariantSpec | None] | Words),
        AfterValidator(_distinct_files),
    ] = {}
    """The builds of this image. Under a `parent`, those of its variants to keep."""
    replace: NamePatterns = []
    """Protected packages of the base that steps may replace or remove. * matches any text."""
    steps: Annotated[
        list[AnyStep], BeforeValidator(lambda value: [value] if isinstance(value, dict) else value)
    ] = []
    """What to add to the base, in order."""
    user: User | None = None
    workdir: PathInImage | None = None
    entrypoint: Command | None = None
    cmd: Command | None = None
    expose: Annotated[list[Port], WORDS, SCALAR_OR_LIST] = []
    volumes: Annotated[list[Volume], ONE_OR_MANY, SCALAR_OR_LIST] = []
    labels: dict[LabelName, Expandable] = {}

    @model_validator(mode="after")
    def _one_base(self) -> Self:
        given = [key for key in ("parent", "dockerfile", "base") if getattr(self, key)]
        if len(given) > 1:
            cause = f"An image has either `{given[0]}` or `{given[1]}`"
            raise problem(cause, "Remove one.", key=given[1])
        return self
