"""Recipes that need more than simulated GPUs have, with stand-ins that work or are broken."""

from functools import partial
from unittest.mock import patch

import torch
from kiln_recipes import recipe
from kiln_recipes.builtin import apex, attention, precision, sparsity, transfers

from . import _hardware as hardware


@recipe()
def apex_stand_in(trial):
    with hardware.apex():
        return apex.apex(trial)


@recipe()
def apex_wrong_adam(trial):
    with hardware.apex(adam=partial(torch.optim.AdamW, betas=(0.5, 0.999))):
        apex.apex(trial)


@recipe()
def apex_wrong_norm(trial):
    with hardware.apex(norm=partial(torch.nn.LayerNorm, eps=1e-2)):
        apex.apex(trial)


@recipe()
def fp8_stand_in(trial):
    with hardware.on_cpu("fp8"), hardware.transformer_engine():
        return precision.fp8(trial)


@recipe()
def fp8_unused(trial):
    with hardware.on_cpu("fp8"), hardware.transformer_engine(works=False):
        precision.fp8(trial)


@recipe()
def attention_cudnn_absent(trial):
    attention.attention_cudnn(trial)


@recipe()
def sparsity_absent(trial):
    refusal = RuntimeError("CUDA error: architecture mismatch when calling `cusparseLtInit`")
    with patch("torch.sparse.to_sparse_semi_structured", side_effect=refusal):
        sparsity.sparsity(trial)


@recipe()
def streams_stand_in(trial):
    with hardware.cuda_streams(0, 1, 21, 11, 51):
        return transfers.streams(trial)
