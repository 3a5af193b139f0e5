"""A network whose output layer holds most of the weights, as with a large vocabulary."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from .base import Batch, Model, Score, seeded, sorted_draw

CLASSES_IN_USE = 64


@dataclass(frozen=True)
class Wide:
    features: int
    hidden: int
    vocabulary: int
    rows_per_rank: int
    learning_rate: float

    def model(self) -> "WideNetwork":
        return WideNetwork(self)

    def batch(self, step: int, ranks: int) -> Batch:
        """Noisy copies of a few prototypes, whose labels are spread over the vocabulary."""
        prototypes = torch.randn(CLASSES_IN_USE, self.features, generator=seeded(0))
        random, rows = seeded(step + 1), self.rows_per_rank * ranks
        classes = sorted_draw(CLASSES_IN_USE, rows, random)
        return {
            "features": prototypes[classes] + torch.randn(rows, self.features, generator=random),
            "labels": classes * (self.vocabulary // CLASSES_IN_USE),
        }


SMALL = Wide(features=64, hidden=128, vocabulary=1024, rows_per_rank=16, learning_rate=3e-3)
LARGE = Wide(features=1024, hidden=2048, vocabulary=65536, rows_per_rank=2048, learning_rate=1e-4)


class Hidden(nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.gelu(super().forward(x))


class WideNetwork(Model):
    def __init__(self, size: Wide) -> None:
        super().__init__()
        self.hidden = Hidden(size.features, size.hidden)
        self.output = nn.Linear(size.hidden, size.vocabulary)

    def forward(self, batch: Batch) -> Score:
        return self.score(self.output(self.hidden(batch["features"])), batch["labels"])

    def blocks(self) -> list[nn.Module]:
        return [self.hidden]
