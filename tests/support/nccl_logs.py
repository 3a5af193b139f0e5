"""Logs in the forms that NCCL 2.19 to 2.28 and its plug-ins write at NCCL_DEBUG=INFO."""


def log(*lines):
    return "".join(f"gpu-07:412:498 [0] NCCL INFO {line}\n" for line in lines)


def channels(via):
    return log(
        f"Channel 00/0 : 15[7] -> 0[0] [receive] via {via}",
        f"Channel 01/0 : 0[0] -> 8[0] [send] via {via}",
        "Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM",
        "Connected all rings",
    )


START = log(
    "Bootstrap : Using eth0:10.0.4.7<0>",
    "NET/Plugin : dlerror=libnccl-net.so: cannot open shared object file: No such file or "
    "directory No plugin found (libnccl-net.so), using internal implementation",
    "dlvsym failed on mlx5dv_get_data_direct_sysfs_path - /lib/libmlx5.so: undefined symbol: "
    "mlx5dv_get_data_direct_sysfs_path, version MLX5_1.25",
    "cudaDriverVersion 12040",
)
VERBS = START + log(
    "NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_1:1/IB [RO]; OOB eth0:10.0.4.7<0>", "Using network IB"
)
NO_VERBS = START + log(
    "NET/IB : No device found.", "NET/Socket : Using [0]eth0:10.0.4.7<0>", "Using network Socket"
)
INFINIBAND = VERBS + channels("NET/IB/0/GDRDMA")
PROXIED = VERBS + channels("NET/IB/1(3)/GDRDMA/Shared")
ROCE = log(
    "Plugin Path : /opt/hpcx/nccl_rdma_sharp_plugin/lib/libnccl-net.so",
    "NET/IB : Using [0]mlx5_bond_1:1/RoCE [RO]; OOB bond0:10.0.4.7<0>",
    "Using network IBext_v8",
) + channels("NET/IBext_v8/0")
MIXED_PORTS = log(
    "NET/IB : Using [0]mlx5_0:1/IB/SHARP [1]mlx5_1:1/RoCE [2]mlx5_2:1/IB [3]mlx5_3:1/IB [RO]; "
    "OOB eth0:10.0.4.7<0>",
    "NET/IB : Made virtual device [4] name=mlx5_2+mlx5_3 speed=400000 ndevs=2",
    "Using network IB",
)
MERGED_PORTS = log(
    "NET/IB : Using [0]={[0] mlx5_0:1/IB, [1] mlx5_1:1/IB} [1]mlx5_2:1/RoCE [RO]; OOB eth0",
    "Using network IB",
)


def plug_in(name, link, prefix="IB"):
    devices = f"NET/{prefix} : Using [0]mlx5_0:1/{link} [RO]; OOB eth0:10.0.4.7<0>"
    return log(devices, f"Using network {name}") + channels(f"NET/{name}/0/GDRDMA")


EFA = log(
    "NET/OFI Selected Provider is efa (found 4 nics)", "Using network AWS Libfabric"
) + channels("NET/AWS Libfabric/0/GDRDMA")
OFI_OVER_TCP = log(
    "NET/OFI Selected provider is tcp, fabric is 10.0.4.0/24 (found 1 nics)",
    "Using network Libfabric",
) + channels("NET/Libfabric/0")
SOCKETS = NO_VERBS + channels("NET/Socket/0")
DISABLED = log("NCCL_IB_DISABLE set by environment to 1.") + SOCKETS
NVLINK = NO_VERBS + log("Channel 00/0 : 3[3] -> 4[0] via P2P/MNNVL")
ONE_NODE = NO_VERBS + log(
    "comm 0x55d0 rank 0 nRanks 8 nNodes 1 localRanks 8 localRank 0 MNNVL 0",
    "Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM",
)
