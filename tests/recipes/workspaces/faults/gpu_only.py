"""Each GPU recipe on CPU: with a stand-in that works, and with one that is broken."""

from functools import partial
from unittest.mock import patch

import torch
import torch.nn.functional as F
from kiln_recipes import recipe
from kiln_recipes.builtin import apex, attention, cudnn, precision, replicated, sparsity, transfers

from . import _hardware as hardware
from ._patching import multiply_as_tf32, wrap

CPU = torch.device("cpu")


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
def tf32_stand_in(trial):
    with hardware.on_cpu("tf32"), patch.object(torch.Tensor, "__matmul__", multiply_as_tf32):
        return precision.tf32(trial)


@recipe()
def tf32_unused(trial):
    precision.tf32(trial)


@recipe()
def attention_efficient_stand_in(trial):
    with hardware.attention_kernel("efficient"):
        return attention.attention_efficient(trial)


@recipe()
def attention_efficient_wrong(trial):
    with hardware.attention_kernel("efficient", scale=1.01):
        attention.attention_efficient(trial)


@recipe()
def attention_cudnn_stand_in(trial):
    with hardware.attention_kernel("cudnn"):
        return attention.attention_cudnn(trial)


@recipe()
def attention_cudnn_falling_back(trial):
    with hardware.attention_kernel("flash"):
        attention.attention_cudnn(trial)


@recipe()
def attention_cudnn_absent(trial):
    attention.attention_cudnn(trial)


@recipe()
def cudnn_stand_in(trial):
    with patch("torch.backends.cudnn.is_acceptable"):
        return cudnn.cudnn(trial)


@recipe()
def cudnn_unused(trial):
    cudnn.cudnn(trial)


@recipe()
def cudnn_mistuned(trial):
    def convolve(original, images, kernels):
        mistuned = torch.backends.cudnn.benchmark and images.dtype == torch.float32
        return original(images, kernels.flip(-1) if mistuned else kernels)

    wrap(F, "conv2d", convolve)
    with patch("torch.backends.cudnn.is_acceptable"):
        cudnn.cudnn(trial)


@recipe()
def sparsity_stand_in(trial):
    def compress(weights):
        assert (weights.view(-1, 4) == 0).sum(1).min() >= 2
        return weights

    with patch("torch.sparse.to_sparse_semi_structured", compress):
        return sparsity.sparsity(trial)


@recipe()
def sparsity_misplacing(trial):
    torch.sparse.to_sparse_semi_structured = lambda weights: weights.roll(1, 1)
    sparsity.sparsity(trial)


@recipe()
def sparsity_absent(trial):
    refusal = RuntimeError("CUDA error: architecture mismatch when calling `cusparseLtInit`")
    with patch("torch.sparse.to_sparse_semi_structured", side_effect=refusal):
        sparsity.sparsity(trial)


@recipe()
def data_parallel_stand_in(trial):
    with (
        patch.object(type(trial.world), "gpus", [CPU]),
        patch("torch.cuda.max_memory_allocated", return_value=0),
    ):
        return replicated.data_parallel(trial)


@recipe()
def data_parallel_on_one_device(trial):
    type(trial.world).gpus = [CPU, torch.device("cuda", 1)]
    replicated.data_parallel(trial)


def peer():
    return patch.multiple(transfers, next_gpu=lambda world: world.device)


def lose_the_last_value():
    wrap(torch.Tensor, "copy_", lambda copy, to, source, **_: copy(to[:-1], source[:-1]))


@recipe()
def host_transfer_stand_in(trial):
    return transfers.host_transfer(trial)


@recipe()
def host_transfer_torn(trial):
    lose_the_last_value()
    transfers.host_transfer(trial)


@recipe()
def peer_transfer_stand_in(trial):
    with peer(), patch("torch.cuda.can_device_access_peer", return_value=True):
        return transfers.peer_transfer(trial)


@recipe()
def peer_transfer_torn(trial):
    lose_the_last_value()
    peer_transfer_stand_in(trial)


@recipe()
def streams_stand_in(trial):
    with hardware.cuda_streams(0, 1, 21, 11, 51):
        return transfers.streams(trial)


@recipe()
def streams_taking_turns(trial):
    with hardware.cuda_streams(0, 1, 21, 21, 51):
        transfers.streams(trial)
