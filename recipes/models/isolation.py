"""Makes sure that examples which share a row cannot see each other."""

from typing import Any

import torch

from ..errors import NotRun
from .huggingface import HuggingFace, mask_between_examples
from .stand_in import stand_in_for

EXAMPLE_LENGTH = 2
TOLERANCE = 1e-3
"""As a share of the difference that the first example makes when nothing keeps it apart."""


def isolate_examples(model: HuggingFace, length: int) -> None:
    """Newer transformers tells examples apart by their positions. Others get a mask from us."""
    probe = stand_in_for(model.network).eval()
    if _isolates(probe, with_mask=False):
        return
    window = getattr(model.network.config, "sliding_window", None) or length
    # Our mask replaces the model's own, so it would undo a sliding window.
    if window < length or not _isolates(probe, with_mask=True):
        raise NotRun(
            f"{model.network.config.model_type} would let the examples in a row see each other"
        )
    model.needs_example_mask = True


@torch.no_grad()
def _isolates(probe: Any, with_mask: bool) -> bool:
    """Whether an example gets the same logits after another as it does alone."""
    tokens = torch.arange(1, 1 + 2 * EXAMPLE_LENGTH)[None]
    positions = torch.arange(EXAMPLE_LENGTH).repeat(1, 2)
    mask = {"attention_mask": mask_between_examples(positions)} if with_mask else {}
    try:
        alone = probe(input_ids=tokens[:, EXAMPLE_LENGTH:]).logits
        joined = probe(input_ids=tokens).logits
        packed = probe(input_ids=tokens, position_ids=positions, **mask).logits
    except Exception:  # A model that takes no positions, or no such mask, may raise anything.
        return False
    leak, control = ((row[:, EXAMPLE_LENGTH:] - alone).abs().max() for row in (packed, joined))
    return bool(leak < TOLERANCE * control)
