"""The `download` step."""

from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import BeforeValidator

from torchkiln.archives import unpack
from torchkiln.credentials import check_url
from torchkiln.files import file_name
from torchkiln.parsing.validation import Strict
from torchkiln.parsing.values import (
    Mode,
    PathInImage,
    Text,
    WebAddress,
    matching,
)
from torchkiln.parsing.variables import dump_expandable
from torchkiln.spec.steps.step import Fetch, Step, write_placement
from torchkiln.spec.trees import Tree


class Download(Strict):
    url: WebAddress
    sha256: Annotated[
        Text,
        BeforeValidator(lambda value: str(value).lower().removeprefix("sha256:")),
        matching("[0-9a-f]{64}", "a SHA-256 checksum", "Take it from `sha256sum FILE`."),
    ]
    to: PathInImage
    """The file to write; or the folder, if it ends in / or `extract` is set."""
    extract: bool = False
    """Unpack a tar or zip archive."""
    mode: Mode | None = None


class DownloadStep(Step):
    kind: ClassVar[str] = "download"
    download: Download

    def check(self) -> None:
        check_url(self.download.url, self.where.at("download", "url"))

    def write_files(self, folder: Path, fetch: Fetch) -> None:
        file = fetch(self.download.url, self.download.sha256, self.where.at("download", "sha256"))
        place = write_placement(folder, self._file_name, self.download.to, self._mode)
        if self._file_name:
            Tree(file, self.where.root).copy_to(place)
        else:
            unpack(file, place, self.where)

    def inputs(self) -> object:
        return [
            self._file_name,
            dump_expandable(self.download.to),
            self._mode,
            self.download.sha256,
        ]

    def downloads(self) -> list[str]:
        return [self.download.sha256]

    @property
    def _file_name(self) -> str | None:
        return None if self.download.extract else file_name(self.download.url)

    @property
    def _mode(self) -> str | None:
        return self.download.mode or (None if self.download.extract else "644")
