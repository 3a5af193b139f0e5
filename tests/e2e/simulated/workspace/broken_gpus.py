"""The recipes that only a GPU runs, each with its subject broken."""

import os
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
from kiln_recipes import recipe
from kiln_recipes.builtin import attention, cudnn, precision, replicated, sparsity, transfers
from torch.nn.attention import SDPBackend, sdpa_kernel

from ._attempts import attempt, wrapped


@recipe(gpus=1)
def tf32_unused(trial):
    attempt(precision.tf32, trial, patch.dict(os.environ, NVIDIA_TF32_OVERRIDE="0"))


@recipe(gpus=1)
def attention_efficient_wrong(trial):
    def attend(original, query, *rest, **options):
        return original(query * 1.1, *rest, **options)

    attempt(
        attention.attention_efficient, trial, wrapped(F, "scaled_dot_product_attention", attend)
    )


@recipe(gpus=1)
def attention_cudnn_falling_back(trial):
    def attend(original, *inputs, **options):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return original(*inputs, **options)

    attempt(attention.attention_cudnn, trial, wrapped(F, "scaled_dot_product_attention", attend))


@recipe(gpus=1)
def cudnn_unused(trial):
    attempt(cudnn.cudnn, trial, torch.backends.cudnn.flags(enabled=False))


@recipe(gpus=1)
def cudnn_mistuned(trial):
    def convolve(original, images, kernels):
        mistuned = torch.backends.cudnn.benchmark and images.is_cuda
        return original(images, kernels.flip(-1) if mistuned else kernels)

    attempt(cudnn.cudnn, trial, wrapped(F, "conv2d", convolve))


@recipe(gpus=1)
def sparsity_misplacing(trial):
    def compress(original, weights):
        return original(weights.roll(1, 1))

    attempt(sparsity.sparsity, trial, wrapped(torch, "_cslt_compress", compress))


@recipe(gpus=2)
def data_parallel_on_one_device(trial):
    def start(original, self, module, devices):
        original(self, module, devices[:1])

    attempt(replicated.data_parallel, trial, wrapped(torch.nn.DataParallel, "__init__", start))


def losing_the_last_value():
    return wrapped(torch.Tensor, "copy_", lambda copy, to, source, **_: copy(to[:-1], source[:-1]))


@recipe(gpus=1)
def host_transfer_torn(trial):
    attempt(transfers.host_transfer, trial, losing_the_last_value())


@recipe(gpus=2)
def peer_transfer_torn(trial):
    attempt(transfers.peer_transfer, trial, losing_the_last_value())


@recipe(gpus=1)
def streams_taking_turns(trial):
    """The simulator's streams do."""
    attempt(transfers.streams, trial)


# The simulator's own guards.


@recipe(gpus=1)
def kernel_without_a_twin(trial):
    attempt(lambda _: torch.cuda._sleep(1), trial)


@recipe(gpus=2)
def ranks_disagreeing(trial):
    data = torch.ones(1 + trial.world.rank, device=trial.world.device)
    attempt(lambda _: dist.all_reduce(data, group=dist.new_group()), trial)
