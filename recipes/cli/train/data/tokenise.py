"""Turns rows into each task's examples."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .labels import Labels
from .rows import Row
from .store import Example

CHUNK_CHARACTERS = 2**18


def causal(rows: Iterable[Row], tokenizer: Any, length: int, labels: Labels) -> Iterator[Example]:
    """Rows are joined by the end-of-text token, and cut into windows that overlap by one token."""
    start = (
        [tokenizer.bos_token_id] if tokenizer("a").input_ids[0] == tokenizer.bos_token_id else []
    )
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    pending: list[int] = []
    for chunk in _chunks(rows):
        for tokens in _encode(tokenizer, chunk, add_special_tokens=False):
            pending += start + tokens + end
        whole = max(0, len(pending) - 1) // length * length
        yield from (Example(pending[at : at + length + 1]) for at in range(0, whole, length))
        del pending[:whole]
    if len(pending) > 1:
        yield Example(pending)


def masked(rows: Iterable[Row], tokenizer: Any, length: int, labels: Labels) -> Iterator[Example]:
    """A long row becomes several examples, each between the tokenizer's special tokens."""
    framed, bare = (tokenizer("a", add_special_tokens=add).input_ids for add in (True, False))
    before = next(at for at in range(len(framed)) if framed[at : at + len(bare)] == bare)
    start, end = framed[:before], framed[before + len(bare) :]
    room = length - len(start) - len(end)
    for chunk in _chunks(rows):
        for tokens in _encode(tokenizer, chunk, add_special_tokens=False):
            for at in range(0, len(tokens), room):
                yield Example(start + tokens[at : at + room] + end)


def labelled(rows: Iterable[Row], tokenizer: Any, length: int, labels: Labels) -> Iterator[Example]:
    """A long row is truncated."""
    for chunk in _chunks(rows):
        encoded = _encode(tokenizer, chunk, truncation=True, max_length=length)
        yield from map(Example, encoded, map(labels.number, chunk))


TOKENISERS: dict[str, Callable[[Iterable[Row], Any, int, Labels], Iterator[Example]]] = {
    "causal-lm": causal,
    "masked-lm": masked,
    "classification": labelled,
}


def _encode(tokenizer: Any, rows: list[Row], **options: object) -> list[list[int]]:
    encoded: list[list[int]] = tokenizer(
        [row.text for row in rows], verbose=False, **options
    ).input_ids
    return encoded


def _chunks(rows: Iterable[Row]) -> Iterator[list[Row]]:
    chunk, size = list[Row](), 0
    for row in rows:
        chunk.append(row)
        size += len(row.text) + 100  # Short rows cost memory too.
        if size >= CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
