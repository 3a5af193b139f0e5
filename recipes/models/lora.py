"""Low-rank adapters, through peft."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

Weights = dict[str, torch.Tensor]
_WRAPPING = re.compile(r"\.base_layer|\.modules_to_save\.default")
_ONLY_WITH_ADAPTERS = re.compile(r"\.lora_|\.original_module\.")


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float | None = None
    """None means twice the rank."""
    dropout: float = 0.0
    targets: Sequence[str] = ()
    """Names of layers. By default, every linear layer but the output layer."""
    task: str | None = "CAUSAL_LM"
    """As peft names it."""

    def add_to(self, network: Any) -> Any:
        """Changes `network` in place, and returns peft's wrapper, which only saving needs."""
        import peft

        # A classifier's head is new, so all of it is trained.
        head = [
            name
            for name, child in network.named_children()
            if self.task == "SEQ_CLS" and child is not network.base_model and [*child.parameters()]
        ]
        settings = peft.LoraConfig(
            r=self.rank,
            lora_alpha=self.alpha or 2 * self.rank,
            lora_dropout=self.dropout,
            target_modules=list(self.targets) or "all-linear",
            modules_to_save=head or None,
            task_type=self.task,
        )
        return peft.get_peft_model(network, settings)


def merged(empty: Any, weights: Weights) -> Weights:
    """Some of a model's weights with their adapters added in, under the plain model's names.

    `empty` is the model with its adapters, on the meta device. It is used up, as are `weights`.
    """
    from peft.tuners.lora import LoraLayer

    empty.load_state_dict(weights, strict=False, assign=True)
    for layer in empty.modules():
        if isinstance(layer, LoraLayer) and not next(layer.parameters()).is_meta:
            layer.merge()
    return {
        _WRAPPING.sub("", name): weight
        for name, weight in empty.state_dict().items()
        if name in weights and not _ONLY_WITH_ADAPTERS.search(name)
    }
