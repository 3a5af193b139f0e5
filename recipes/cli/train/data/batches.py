"""A step's batch is a pure function of the data, the seed and the step's number.

So a run resumes at the right place, on any number of ranks, with no state of a loader to restore.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ....models.base import IGNORED, Batch, seeded
from ..config import Config
from .shuffle import shuffled
from .store import Example, TokenStore

MASKED_SHARE = 0.15
ALIGNMENT = 16
"""Rows are padded to a multiple of this. Another value would change a resumed run's masks."""


class Batches:
    def __init__(
        self, store: TokenStore, config: Config, tokenizer: Any, classes: Sequence[str]
    ) -> None:
        self.store, self.config, self.tokenizer = store, config, tokenizer
        self.steps_per_epoch = -(-len(store) // config.batch_size)
        numbers = {name.casefold(): number for number, name in enumerate(classes)}
        self.class_of = [numbers[name.casefold()] for name in store.about["labels"]]

    def for_step(self, step: int) -> Batch:
        epoch, number = divmod(step, self.steps_per_epoch)
        key = f"{self.config.seed} {epoch}"
        order = (shuffled(position, len(self.store), key) for position in self._positions(number))
        return self._collate(self.store.read(order), hash((self.config.seed, step)) % 2**32)

    def in_order(self) -> Iterator[Batch]:
        for number in range(self.steps_per_epoch):
            yield self._collate(self.store.read(self._positions(number)), seed=number)

    def _positions(self, number: int) -> range:
        size = self.config.batch_size
        return range(number * size, min(len(self.store), (number + 1) * size))

    def _collate(self, examples: list[Example], seed: int) -> Batch:
        # A short batch is filled with rows that have no targets, so that every rank has work.
        real = len(examples)
        examples = examples + examples[:1] * (self.config.batch_size - real)
        rows = [example.tokens for example in examples]
        if self.config.task == "causal-lm":
            # No attention mask: the padding comes last, and a causal model never looks ahead.
            batch = {
                "input_ids": self._pad([row[:-1] for row in rows], self.tokenizer.pad_token_id),
                "labels": self._pad([row[1:] for row in rows], IGNORED),
            }
        else:
            batch = {
                "input_ids": self._pad(rows, self.tokenizer.pad_token_id),
                "attention_mask": self._pad([[1] * len(row) for row in rows], 0),
            }
            if self.config.task == "masked-lm":
                batch |= self._masked(batch["input_ids"], seeded(seed))
            else:
                batch["labels"] = torch.tensor([self.class_of[one.label] for one in examples])
        batch["labels"][real:] = IGNORED
        return batch

    def _pad(self, rows: Sequence[Sequence[int]], filler: int) -> torch.Tensor:
        length = -(-max(1, *map(len, rows)) // ALIGNMENT) * ALIGNMENT
        length = min(length, self.config.sequence_length or length)
        return torch.tensor([[*row, *[filler] * (length - len(row))] for row in rows])

    def _masked(self, tokens: torch.Tensor, random: torch.Generator) -> Batch:
        """As BERT: of the chosen tokens, 80% are masked, 10% replaced and 10% kept."""
        draw, action = torch.rand(2, *tokens.shape, generator=random)
        special = torch.isin(tokens, torch.tensor(self.tokenizer.all_special_ids))
        draw[special] = 2
        # Even the shortest row gets one target.
        chosen = ((draw < MASKED_SHARE) | (draw == draw.amin(1, keepdim=True))) & ~special
        random_tokens = torch.randint(len(self.tokenizer), tokens.shape, generator=random)
        inputs = torch.where(chosen & (action < 0.9), random_tokens, tokens)
        inputs[chosen & (action < 0.8)] = self.tokenizer.mask_token_id
        return {"input_ids": inputs, "labels": tokens.masked_fill(~chosen, IGNORED)}
