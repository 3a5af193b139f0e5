"""A step's batch is a pure function of the data, the seed and the step's number.

So a run resumes at the right place, on any number of ranks, with no state of a loader to restore.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from ....models.base import IGNORED, Batch, OwnRows, seeded
from ....training.packing import SECOND_TEXT, TOKEN, collate, inputs_in
from ..config import Config
from .shuffle import shuffled
from .store import TokenStore

MASKED_SHARE = 0.15
ALIGNMENT = 16
"""Rows are padded to a multiple of this. Another value would change a resumed run's masks."""


class Batches:
    """With `rank` and `ranks`, a method builds only that rank's rows of each batch."""

    def __init__(
        self, store: TokenStore, config: Config, tokenizer: Any, classes: Sequence[str]
    ) -> None:
        self.store, self.config, self.tokenizer, self.classes = store, config, tokenizer, classes
        self.steps_per_epoch = -(-len(store) // config.batch_size)
        numbers = {name.casefold(): number for number, name in enumerate(classes)}
        self.class_of = [numbers[name.casefold()] for name in store.about["labels"]]

    def for_step(self, step: int, rank: int = 0, ranks: int = 1) -> Batch:
        epoch, number = divmod(step, self.steps_per_epoch)
        key, seed = f"{self.config.seed} {epoch}", hash((self.config.seed, step)) % 2**32
        return self._build(number, lambda at: shuffled(at, len(self.store), key), seed, rank, ranks)

    def ahead(self, steps: range, rank: int, ranks: int) -> Generator[Batch, None, None]:
        """Builds the next step's rows while this step runs."""
        with ThreadPoolExecutor(1) as pool:
            coming = [pool.submit(self.for_step, step, rank, ranks) for step in steps[:1]]
            for step in steps:
                if step + 1 in steps:
                    coming.append(pool.submit(self.for_step, step + 1, rank, ranks))
                yield coming.pop(0).result()

    def in_order(self, rank: int = 0, ranks: int = 1) -> Iterator[Batch]:
        for number in range(self.steps_per_epoch):
            yield self._build(number, int, number, rank, ranks)

    def _build(
        self, number: int, example_at: Callable[[int], int], seed: int, rank: int, ranks: int
    ) -> Batch:
        config, size = self.config, self.config.batch_size
        positions = range(number * size, min(len(self.store), (number + 1) * size))
        each, extra = divmod(size, ranks)
        own = slice(*(at * each + min(at, extra) for at in (rank, rank + 1)))
        # A short batch is filled with rows that have no targets, so that every rank has work.
        real = positions[own]
        filled = [*real, *[positions[0]] * (own.stop - own.start - len(real))]
        examples = self.store.read(map(example_at, filled))
        rows = [example.tokens for example in examples]
        length = self._aligned(max(map(inputs_in if config.is_causal else len, rows)))
        # Dropout and masking draw by the batch's shape, so all ranks pad to the same length.
        if length != config.sequence_length and config.task != "sft" and not config.packing:
            longest = max(self.store.length_of(example_at(at)) for at in positions)
            length = self._aligned(longest - config.is_causal)
        if config.is_causal:
            batch = collate(rows, length, self.tokenizer.pad_token_id, config.packing)
            if config.balancing_loss and not config.packing:  # Padding must not count as load.
                batch["attention_mask"] = _pad([[1] * (len(row) - 1) for row in rows], length, 0)
        else:
            batch = self._for_an_encoder(rows, length)
            if config.task == "masked-lm":
                batch |= self._masked(batch["input_ids"], seeded(seed), own)
            else:
                batch["labels"] = torch.tensor([self.class_of[one.label] for one in examples])
        batch["labels"][len(real) :] = IGNORED
        return OwnRows(batch) if ranks > 1 else batch

    def _aligned(self, longest: int) -> int:
        length = -(-max(1, longest) // ALIGNMENT) * ALIGNMENT
        return min(length, self.config.sequence_length or length)

    def _for_an_encoder(self, rows: Sequence[Sequence[int]], length: int) -> Batch:
        marked = _pad(rows, length, self.tokenizer.pad_token_id)
        batch = {
            "input_ids": marked & TOKEN,
            "attention_mask": _pad([[1] * len(row) for row in rows], length, 0),
        }
        if (second := (marked & SECOND_TEXT).bool()).any():
            batch["token_type_ids"] = second.long()
        return batch

    def _masked(self, tokens: torch.Tensor, random: torch.Generator, own: slice) -> Batch:
        """As BERT: of the chosen tokens, 80% are masked, 10% replaced and 10% kept."""
        shape = (self.config.batch_size, tokens.shape[1])
        draw, action = torch.rand(2, *shape, generator=random)[:, own]
        special = torch.isin(tokens, torch.tensor(self.tokenizer.all_special_ids))
        draw[special] = 2
        # Even the shortest row gets one target.
        chosen = ((draw < MASKED_SHARE) | (draw == draw.amin(1, keepdim=True))) & ~special
        random_tokens = torch.randint(len(self.tokenizer), shape, generator=random)[own]
        inputs = torch.where(chosen & (action < 0.9), random_tokens, tokens)
        inputs[chosen & (action < 0.8)] = self.tokenizer.mask_token_id
        return {"input_ids": inputs, "labels": tokens.masked_fill(~chosen, IGNORED)}


def _pad(rows: Sequence[Sequence[int]], length: int, filler: int) -> torch.Tensor:
    return torch.tensor([[*row, *[filler] * (length - len(row))] for row in rows])
