"""Adapts any transformers model with a head to the trainer's `Model` interface."""

from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from .base import Batch, Model, Score
from .output_layer import OutputLayer


class HuggingFace(Model):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network
        self.output_layer: OutputLayer | None = None
        """If set, the logits are computed in chunks."""
        self.heads = getattr(network.config, "num_key_value_heads", None) or getattr(
            network.config, "num_attention_heads", 1
        )

    def forward(self, batch: Batch) -> Score:
        inputs = {name: tensor for name, tensor in batch.items() if name != "labels"}
        if self.output_layer:
            return self.output_layer.score(self.network, inputs, batch["labels"])
        return self.score(self.network(**inputs).logits, batch["labels"])

    def blocks(self) -> list[nn.Module]:
        """The layers in the model's largest ModuleList."""
        lists = [part for part in self.network.modules() if isinstance(part, nn.ModuleList)]
        layers = max(lists, key=_weights, default=nn.ModuleList())
        # A layer cannot be sharded by itself if it shares weights, or if it has no forward().
        if _weights(layers) < sum(map(_weights, layers)):
            return []
        return [layer for layer in layers if type(layer).forward is not nn.Module.forward]

    def tensor_plan(self) -> dict[str, str]:
        """The config's base_model_tp_plan, if column and row splits are enough to carry it out."""
        patterns = getattr(self.network.config, "base_model_tp_plan", None) or {}
        modules = dict(self.named_modules())
        prefix = f"network.{self.network.base_model_prefix}."
        plan = {
            name: how
            for name in modules
            for pattern, how in patterns.items()
            if fnmatchcase(name, prefix + pattern)
        }
        # An unsplit weight next to split layers, such as a per-head norm, would miss some heads.
        for parent in {name.rpartition(".")[0] for name in plan}:
            for weight, _ in modules[parent].named_parameters(parent):
                if plan.get(weight.rpartition(".")[0]) not in ("colwise", "rowwise"):
                    return {}
        return plan


def _weights(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
