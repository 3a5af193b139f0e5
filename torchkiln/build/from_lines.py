"""The images that a Dockerfile of the user's own starts from."""

import re
from collections.abc import Iterator, Mapping

# A FROM with --platform is left alone: it may name an image for another machine.
_FROM = re.compile(
    r"^[ \t]*FROM[ \t]+((?:--\S+[ \t]+)*)(\S+)(?:[ \t]+AS[ \t]+(\S+))?[ \t\r]*$", re.I | re.M
)
_ARG = re.compile(r"""^[ \t]*ARG[ \t]+(\w+)=["']?([^\s"']*)["']?[ \t\r]*$""", re.I | re.M)
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)(?::-([^}]*))?\}")


def from_images(dockerfile: str, arguments: Mapping[str, str]) -> list[str]:
    return list(dict.fromkeys(image for _, image in _images(dockerfile, arguments)))


def with_images(dockerfile: str, arguments: Mapping[str, str], new: Mapping[str, str]) -> str:
    """The same text, with each image in `new` replaced."""
    for line, image in reversed(list(_images(dockerfile, arguments))):
        if image in new:
            dockerfile = dockerfile[: line.start(2)] + new[image] + dockerfile[line.end(2) :]
    return dockerfile


def _images(dockerfile: str, arguments: Mapping[str, str]) -> Iterator[tuple[re.Match[str], str]]:
    lines = list(_FROM.finditer(dockerfile))
    values: dict[str, str] = {}

    def expand(text: str) -> str:
        def value(found: re.Match[str]) -> str:
            name = found[1] or found[2]
            return values.get(name) or arguments.get(name) or found[3] or found[0]

        return _VARIABLE.sub(value, text)

    for name, default in _ARG.findall(dockerfile, 0, lines[0].start() if lines else 0):
        values[name] = arguments.get(name, expand(default))
    stages = {"scratch"}
    for line in lines:
        image = expand(line[2])
        if not (line[1] or "$" in image or image.lower() in stages):
            yield line, image
        stages.add((line[3] or "").lower())
