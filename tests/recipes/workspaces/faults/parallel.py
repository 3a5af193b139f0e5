"""Each recipe here breaks something in torch, then runs the built-in recipe that must notice."""

import torch
import torch.distributed as dist
from kiln_recipes import recipe
from kiln_recipes.builtin import amp, deepspeed, fsdp, language, model_parallel, nccl, replicated
from kiln_recipes.suite.parity import reference
from kiln_recipes.training.strategies import tensor
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import schedules
from torch.distributed.tensor import Partial
from torch.distributed.tensor.parallel import RowwiseParallel
from torch.nn.parallel import DistributedDataParallel

from ._patching import sabotage, wrap


def never_synchronise():
    DistributedDataParallel.forward = lambda self, batch: self.module(batch)


@recipe()
def ddp_unsynchronised(trial):
    never_synchronise()
    replicated.ddp(trial)


@recipe()
def ddp_summing(trial):
    def add_up(_, bucket):
        work = dist.all_reduce(bucket.buffer(), async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    def construct(original, self, *args, **kwargs):
        original(self, *args, **kwargs)
        self.register_comm_hook(None, add_up)

    wrap(DistributedDataParallel, "__init__", construct)
    replicated.ddp(trial)


@recipe()
def bert_unsynchronised(trial):
    never_synchronise()
    language.bert(trial)


@recipe()
def amp_unsynchronised(trial):
    never_synchronise()
    amp.amp(trial)


@recipe()
def causal_lm_unsynchronised(trial):
    never_synchronise()
    language.causal_lm(trial)


@recipe()
def fsdp_unreduced(trial):
    def keep_own_part(output, input, *_, **__):
        output.copy_(input.chunk(trial.world.size)[trial.world.rank])

    dist.reduce_scatter_tensor = dist.reduce_scatter_single = keep_own_part
    fsdp.fsdp(trial)


@recipe()
def zero_silent(trial):
    ZeroRedundancyOptimizer._sync_params = lambda self: None
    replicated.zero(trial)


@recipe()
def fairscale_silent(trial):
    from fairscale.optim import OSS

    OSS._broadcast_params = lambda self: None
    replicated.fairscale(trial)


@recipe()
def fsdp1_whole(trial):
    sabotage("fsdp")
    fsdp.fsdp1(trial)


@recipe()
def fsdp2_whole(trial):
    sabotage("fsdp")
    fsdp.fsdp2(trial)


@recipe(ranks=4)
def hybrid_whole(trial):
    sabotage("fsdp")
    fsdp.hybrid(trial)


@recipe()
def tensor_parallel_whole(trial):
    tensor.parallelize_module = lambda *args: None
    model_parallel.tensor_parallel(trial)


@recipe(ranks=4)
def fsdp_tensor_parallel_unreduced(trial):
    tensor.STYLES["rowwise"] = lambda: RowwiseParallel(output_layouts=Partial())
    model_parallel.fsdp_tensor_parallel(trial)


@recipe()
def pipeline_parallel_averaging(trial):
    # With no scale_grads in its signature, the schedule is left to its default.
    wrap(schedules, "Schedule1F1B", lambda original, *args, **kwargs: original(*args, **kwargs))
    model_parallel.pipeline_parallel(trial)


@recipe()
def expert_parallel_misdelivering(trial):
    def reverse(original, result, rows, *sizes):
        original(result, rows.flip(0) if rows.is_floating_point() else rows, *sizes)

    wrap(dist, "all_to_all_single", reverse)
    model_parallel.expert_parallel(trial)


@recipe()
def nccl_local_all_to_all(trial):
    dist.all_to_all_single = lambda result, rows: result.copy_(rows)
    nccl.nccl(trial)


@recipe()
def nccl_idle_broadcast(trial):
    dist.broadcast = lambda *args: None
    nccl.nccl(trial)


@recipe()
def causal_lm_frozen(trial):
    torch.optim.AdamW.step = lambda self: None
    language.causal_lm(trial)


@recipe()
def fsdp_frozen(trial):
    reference.cache_clear()
    torch.optim.AdamW.step = lambda self: None
    fsdp.fsdp(trial)


def double_deepspeeds_gradients():
    from deepspeed import DeepSpeedEngine

    wrap(DeepSpeedEngine, "backward", lambda original, self, loss: original(self, 2 * loss))


@recipe(libraries=["deepspeed"], seconds=600)
def deepspeed1_doubling(trial):
    double_deepspeeds_gradients()
    deepspeed.deepspeed1(trial)


@recipe(libraries=["deepspeed"], seconds=600)
def deepspeed2_doubling(trial):
    double_deepspeeds_gradients()
    deepspeed.deepspeed2(trial)


@recipe(libraries=["deepspeed"], seconds=600)
def deepspeed3_doubling(trial):
    double_deepspeeds_gradients()
    deepspeed.deepspeed3(trial)
