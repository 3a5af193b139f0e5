"""What NCCL's log says of the network between nodes, and whether that will do."""

import pytest

from recipes.suite.fabric import read, rejection
from tests.support import nccl_logs as logs

RDMA = ["mlx5_0"]


@pytest.mark.parametrize(
    ("log", "network", "fabric", "direct"),
    [
        (logs.INFINIBAND, "IB", "infiniband", 2),
        (logs.PROXIED, "IB", "infiniband", 2),
        (logs.ROCE, "IBext_v8", "roce", 0),
        (logs.EFA, "AWS Libfabric", "efa", 2),
        (logs.OFI_OVER_TCP, "Libfabric", "ethernet", 0),
        (logs.SOCKETS, "Socket", "ethernet", 0),
        (logs.VERBS + logs.channels("NET/Socket/0"), "Socket", "ethernet", 0),
        (logs.channels("NET/FasTrak/2/GDRDMA"), "FasTrak", "FasTrak", 2),
    ],
    ids=["ib", "proxied", "roce", "efa", "ofi-tcp", "sockets", "ib-found-not-used", "other"],
)
def test_the_log_shows_what_carried_the_data(log, network, fabric, direct):
    transport = read(log)

    assert (transport.networks, transport.fabrics) == ((network,), (fabric,))
    assert (transport.channels, transport.direct_channels) == (2, direct)


@pytest.mark.parametrize(
    ("ranks", "wanted", "rdma"),
    [
        ([logs.INFINIBAND, logs.VERBS], "infiniband", RDMA),
        ([logs.ROCE] * 2, "roce", RDMA),
        ([logs.EFA] * 2, "efa", RDMA),
        ([logs.ROCE] * 2, None, RDMA),
        ([logs.SOCKETS] * 2, "ethernet", RDMA),
        ([logs.SOCKETS] * 2, None, []),
        ([logs.NVLINK] * 2, None, RDMA),
        ([logs.plug_in("NCCL RDMA Plugin v9", "IB")] * 2, "infiniband", RDMA),
        ([logs.plug_in("NCCL RDMA Plugin v10", "RoCE")] * 2, "roce", RDMA),
        ([logs.plug_in("SPCX", "RoCE")] * 2, "roce", RDMA),
        ([logs.plug_in("SPCX_v10", "IB", prefix="SPCX")] * 2, "infiniband", RDMA),
        ([logs.MIXED_PORTS + logs.channels("NET/IB/2(1)"), logs.MIXED_PORTS], "infiniband", RDMA),
        ([logs.MIXED_PORTS + logs.channels("NET/IB/4/GDRDMA")] * 2, "infiniband", RDMA),
        ([logs.MERGED_PORTS + logs.channels("NET/IB/0")] * 2, "infiniband", RDMA),
        ([logs.MERGED_PORTS + logs.channels("NET/IB/1")] * 2, "roce", RDMA),
    ],
)
def test_the_right_fabric_passes(ranks, wanted, rdma):
    assert rejection([read(log) for log in ranks], wanted, rdma) is None


@pytest.mark.parametrize(
    ("ranks", "wanted", "words"),
    [
        ([logs.INFINIBAND, logs.SOCKETS], "infiniband", "NET/Socket on rank 1, which is ethernet"),
        ([logs.SOCKETS] * 2, None, "though the nodes have RDMA devices (mlx5_0)"),
        ([logs.DISABLED] * 2, "roce", "Unset NCCL_IB_DISABLE."),
        ([logs.OFI_OVER_TCP] * 2, "efa", "needs the aws-ofi-nccl plug-in"),
        ([logs.ROCE] * 2, "infiniband", "which is roce, where infiniband was asked for"),
        ([logs.plug_in("SPCX", "RoCE")] * 2, "infiniband", "NET/SPCX on rank 0, which is roce"),
        ([logs.MIXED_PORTS + logs.channels("NET/IB/1")] * 2, "infiniband", "which is roce, where"),
        (
            [logs.MIXED_PORTS + logs.channels("NET/IB/0") + logs.channels("NET/IB/1")] * 2,
            "infiniband",
            "which is infiniband and roce",
        ),
        ([logs.INFINIBAND, ""], None, "does not show which network"),
        ([logs.VERBS] * 2, "infiniband", "does not show which network"),
    ],
)
def test_15_a_fall_back_to_sockets_or_another_fabric_fails(ranks, wanted, words):
    assert words in rejection([read(log) for log in ranks], wanted, RDMA)
