"""Low-rank adapters, through peft."""

import re
import sys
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
        if not torch.cuda.is_available():
            # peft imports Transformer Engine wherever it finds it, and that may need a driver.
            sys.modules.setdefault("transformer_engine", None)  # type: ignore[arg-type]
        import peft

        settings = peft.LoraConfig(
            r=self.rank,
            lora_alpha=self.alpha or 2 * self.rank,
            lora_dropout=self.dropout,
            target_modules=list(self.targets) or "all-linear",
            modules_to_save=_head_of(network) if self.task == "SEQ_CLS" else None,
            task_type=self.task,
        )
        return peft.get_peft_model(network, settings)


def _head_of(network: Any) -> list[str]:
    """A classifier's head is new, as its pooler may be, so all of both is trained and saved."""
    body = network.base_model
    parts = {**dict(network.named_children()), "pooler": getattr(body, "pooler", None)}
    return [
        name for name, part in parts.items() if part not in (body, None) and [*part.parameters()]
    ]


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
