"""Examples for a causal language model: how they share rows, and how rows become a batch.

An example is a sequence of tokens. The bits above a token's number say how it is trained on.
"""

from array import array
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.nn.functional as F

from ..models.base import IGNORED, Batch

TOKEN = (1 << 28) - 1
SECOND_TEXT = 1 << 28
"""The token belongs to the second text of a pair."""
FIRST = 1 << 29
"""It begins an example, in a row of several."""
UNSCORED = 1 << 30
"""The model reads it, and is not asked to predict it."""
ROWS_AT_A_TIME = 256


def pack(examples: Iterable[Sequence[int]], length: int) -> Iterator[Sequence[int]]:
    """Rows of whole examples. An example's last token is no input, so it takes no room."""
    waiting, size = list[Sequence[int]](), 0
    for example in examples:
        waiting.append(array("i", [example[0] | FIRST, *example[1:]]))
        size += len(example)
        if size >= ROWS_AT_A_TIME * length:
            yield from _best_fit(waiting, length)
            waiting, size = [], 0
    yield from _best_fit(waiting, length)


def _best_fit(examples: list[Sequence[int]], length: int) -> Sequence[Sequence[int]]:
    """The longest goes first, each into the row that it leaves least room in."""
    rows: list[array[int]] = []
    room: list[tuple[int, int]] = []
    for example in sorted(examples, key=len, reverse=True):
        needed = len(example) - 1
        at = bisect_left(room, (needed, 0))
        if at == len(room):
            room.append((length, len(rows)))
            rows.append(array("i"))
        left, number = room.pop(at)
        rows[number].extend(example)
        insort(room, (left - needed, number))
    return rows


def inputs_in(row: Sequence[int]) -> int:
    return len(row) - 1 - int((torch.tensor(row[1:], dtype=torch.long) & FIRST).count_nonzero())


def collate(rows: Sequence[Sequence[int]], length: int, padding: int, packed: bool) -> Batch:
    """There is no attention mask: the padding comes last, and a causal model never looks ahead."""
    columns: dict[str, list[torch.Tensor]] = {"input_ids": [], "labels": [], "position_ids": []}
    for row in rows:
        marked = torch.tensor(row)
        tokens, first = marked & TOKEN, (marked & FIRST).bool()
        first[0] = True
        last = first.roll(-1)
        labels = tokens.masked_fill((marked & UNSCORED).bool(), IGNORED)[~first]
        filler = (0, length - len(labels))
        columns["input_ids"].append(F.pad(tokens[~last], filler, value=padding))
        columns["labels"].append(F.pad(labels, filler, value=IGNORED))
        # A position of 0 is how transformers sees that another example begins.
        count = torch.arange(length)
        columns["position_ids"].append(count - (count * F.pad(first[~last], filler)).cummax(0)[0])
    if not packed:
        del columns["position_ids"]
    return {name: torch.stack(column) for name, column in columns.items()}
