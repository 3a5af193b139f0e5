"""A model's code with made-up weights that take no memory, for probing what that code does."""

import copy
from typing import Any

import torch
from torch import nn

from .base import seeded
from .huggingface import layers_of


def stand_in_for(network: Any) -> Any:
    """It has only as many layers as it takes to have one of each kind."""
    random = seeded(0)
    made_up = {id(weight): _made_up(weight.shape, random) for weight in network.parameters()}
    clone = copy.deepcopy(network, made_up)
    layers = layers_of(clone)
    kinds = [tuple(name for name, _ in layer.named_parameters()) for layer in layers]
    del layers[max(map(kinds.index, kinds), default=0) + 1 :]
    return clone


def _made_up(shape: torch.Size, random: torch.Generator) -> nn.Parameter:
    """Each row is the one before, moved along by one, so they all share a short storage."""
    values = torch.randn(sum(shape) + 1, generator=random)
    # Small enough that attention is spread over all tokens, so that each of them shows.
    values = values / (2 * shape[-1] ** 0.5) if len(shape) > 1 else values / 10 + 1
    weight = values.as_strided(shape[-2:], [1] * len(shape[-2:]))
    if len(shape) > 2:  # The kernels for a stack of experts take only plain matrices.
        weight = weight.contiguous().expand(shape)
    return nn.Parameter(weight, requires_grad=False)
