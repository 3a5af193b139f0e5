"""Decides which indexes may supply a package, so that no namesake stands in for a private one."""

from collections.abc import Collection
from dataclasses import dataclass

from unearth.link import Link

from torchkiln.lock.fetcher import Fetcher
from torchkiln.lock.index_client import listed_sha256
from torchkiln.lock.target import Target

_MAX_DOWNLOADS = 3


@dataclass(frozen=True)
class Supply:
    links: list[Link]
    others: list[Link]
    """The files of that name that uv can see, and may not take."""
    places: list[str]
    """The only indexes that may supply it, if not all may."""


def supply_of(name: str, fetcher: Fetcher, target: Target, hashes: Collection[str]) -> Supply:
    client = fetcher.client
    pages, indexes = client.links(name), client.configured
    everything = [link for links in pages.values() for link in links]
    if any(listed_sha256(link) in hashes for link in everything):
        return Supply(everything, [], [])  # The hash says which file is meant.
    if index := source_index(name, fetcher, target):
        return Supply(client.links_at(index, name), everything, [index])
    private = _private_places(
        name, {place: pages[place] for place in pages if pages[place]}, fetcher
    )
    allowed = private or [place for place in pages if place not in indexes.inherited]
    return Supply(
        [link for place in allowed for link in pages[place]],
        [link for place in pages if place not in allowed for link in pages[place]],
        private,
    )


def source_index(name: str, fetcher: Fetcher, target: Target) -> str | None:
    """The one index that a project takes this package from."""
    sources = (each for each in fetcher.client.configured.sources if each.name == name)
    return next((each.index for each in sources if target.applies(each.marker)), None)


def _share_a_file(ones: list[Link], others: list[Link], fetcher: Fetcher) -> bool:
    """Anyone can publish a file under the same name, so the content has to be the same."""
    if {*map(listed_sha256, ones)} & {*map(listed_sha256, others)} - {None}:
        return True
    by_name = {link.filename: link for link in others}
    pairs = [(link, by_name[link.filename]) for link in ones if link.filename in by_name]
    unknown = [pair for pair in pairs if not all(map(listed_sha256, pair))]
    sha256, where = fetcher.downloader.sha256, fetcher.pip_request.where
    return any(sha256(a, where) == sha256(b, where) for a, b in unknown[:_MAX_DOWNLOADS])


def _private_places(name: str, pages: dict[str, list[Link]], fetcher: Fetcher) -> list[str]:
    """The named places that have this package, and do not just mirror the public project."""
    named = [place for place in pages if place in fetcher.client.configured.named]
    public = fetcher.client.public_links(name) if named and len(pages) > 1 else []
    return [place for place in named if not _share_a_file(pages[place], public, fetcher)]
