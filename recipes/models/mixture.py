"""A mixture of experts: a router sends each token to two of them, and none is dropped."""

from collections.abc import Sequence

import torch
from torch import nn

CHOICES = 2


class Experts(nn.ModuleDict):
    def forward(self, tokens: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        """Applies to each token the expert whose number `chosen` gives."""
        order = chosen.argsort(stable=True)
        counts = [int((chosen == int(number)).sum()) for number in self]
        groups = zip(self.values(), tokens[order].split(counts), strict=True)
        return torch.cat([expert(group) for expert, group in groups])[order.argsort()]


class Mixture(nn.Module):
    def __init__(self, hidden_size: int, experts: Sequence[nn.Module]) -> None:
        super().__init__()
        self.router = nn.Linear(hidden_size, len(experts), bias=False)
        self.experts = Experts({str(number): expert for number, expert in enumerate(experts)})

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = x.flatten(0, -2)
        gates, chosen = self.router(tokens).softmax(-1).topk(CHOICES)
        answers = self.experts(tokens.repeat_interleave(CHOICES, 0), chosen.flatten())
        mixed: torch.Tensor = (answers.unflatten(0, (-1, CHOICES)) * gates[..., None]).sum(1)
        return mixed.view_as(x)
