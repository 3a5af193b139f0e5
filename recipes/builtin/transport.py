"""The network between nodes. NCCL falls back to TCP without an error, and is then far slower."""

import os
from pathlib import Path

import torch

from .. import Failed, Trial, recipe
from ..network import rdma_ports
from ..suite import fabric
from ..suite.measure import MIB


@recipe(gpus=1, nodes=2)
def transport(trial: Trial) -> str:
    """NCCL's own log shows that it joined the nodes by the fabric that was asked for."""
    world = trial.world
    # NCCL connects its trees and rings on first use, so send a small message and a large one.
    for values in (1, trial.sized(cpu=MIB, gpu=16 * MIB)):
        world.sum(torch.ones(values, device=world.device))
    world.synchronize()
    log = Path(os.environ["NCCL_DEBUG_FILE"])
    ranks = world.gather(fabric.read(log.read_text(errors="replace") if log.exists() else ""))
    devices = {port.device for ports in world.gather(rdma_ports()) for port in ports}

    senders = [rank for rank in ranks if rank.channels] or ranks
    used = " and ".join(sorted({name for rank in senders for name in rank.fabrics}))
    networks = " and ".join(sorted({name for rank in ranks for name in rank.networks}))
    channels = sum(rank.channels for rank in ranks)
    direct = sum(rank.direct_channels for rank in ranks)
    trial.record("fabric", used)
    trial.record("fabric asked for", trial.fabric)
    trial.record("network", networks)
    trial.record("gpu direct rdma", 0 < direct == channels)
    trial.record("multi node nvlink", ranks[0].nvlink)
    if rejection := fabric.rejection(ranks, trial.fabric, sorted(devices)):
        raise Failed(rejection)
    if not channels:
        return f"NVLink joins the nodes; beyond it NCCL would use {used} through NET/{networks}"
    return f"{used} through NET/{networks}, with GPUDirect RDMA on {direct} of {channels} channels"
