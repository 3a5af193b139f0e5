"""Checks what ranks need to reach each other: host name, interfaces, RDMA and NCCL's plug-in."""

from collections.abc import Iterable

from ..network import is_loopback
from .facts import Facts
from .finding import Finding, Observation, not_run

FALLS_BACK = "so NCCL falls back to TCP without an error, and is far slower between nodes."


def host_name(facts: Facts) -> Finding:
    if not facts.host_addresses:
        return Observation(f"{facts.host} does not resolve").failed(
            "launch",
            "torchrun announces this name to its workers, and then waits for ever.",
            "Start with --hostname=localhost on one node. On several, add the name to /etc/hosts.",
        )
    seen = Observation(f"{facts.host} is {', '.join(facts.host_addresses)}")
    hidden = is_loopback(facts.host_addresses[0]) and not facts.environment.get(
        "GLOO_SOCKET_IFNAME"
    )
    if hidden and facts.several_nodes:
        return seen.warning(
            "launch",
            "gloo announces this address, which other nodes cannot reach.",
            "Set GLOO_SOCKET_IFNAME to the interface that joins the nodes.",
        )
    return seen.passed()


def interfaces(facts: Facts) -> Finding:
    listed = ", ".join(f"{name} ({own[0]})" for name, own in facts.interfaces.items()) or "none"
    nccl, gloo = (facts.environment.get(f"{name}_SOCKET_IFNAME") for name in ("NCCL", "GLOO"))
    chosen = {"NCCL_SOCKET_IFNAME": nccl, "GLOO_SOCKET_IFNAME": gloo}
    settings = "".join(f"; {name} is {value}" for name, value in chosen.items() if value)
    seen = Observation(
        f"this host has {listed}{settings}", {"interfaces": " ".join(facts.interfaces)}
    )
    fix = "Unset it, or set it to one of these. If the image sets it, take it out: hosts differ."
    if absent := [
        name for name in (gloo or "").split(",") if name and name not in facts.interfaces
    ]:
        cause = f"GLOO_SOCKET_IFNAME names {absent[0]}, which is not here or has no address."
        if absent[0][0] in "^=":
            cause = "GLOO_SOCKET_IFNAME takes whole names. Only NCCL understands ^ and =."
        return seen.failed("launch", cause, fix)
    usable = matching(nccl or "", facts.interfaces)
    if nccl and not usable:
        return seen.failed("launch", "NCCL_SOCKET_IFNAME matches no interface here.", fix)
    if nccl and facts.several_nodes and usable == ["lo"]:
        return seen.warning("launch", "NCCL_SOCKET_IFNAME leaves only loopback.", fix)
    return seen.passed()


def matching(setting: str, names: Iterable[str]) -> list[str]:
    """The names that NCCL selects. Entries are prefixes; `=` means exact, and `^` excludes."""
    exclude, rest = setting.startswith("^"), setting.removeprefix("^")
    entries = [entry.partition(":") for entry in rest.removeprefix("=").split(",") if entry]

    def listed(name: str) -> bool:
        if rest.startswith("="):
            return any(name == entry for entry, _, _ in entries)
        # Excluding one port, as in ^mlx5_0:2, leaves the device's others.
        return any(name.startswith(entry) and not (exclude and port) for entry, _, port in entries)

    return [name for name in names if not entries or listed(name) != exclude]


def infiniband(facts: Facts) -> Finding:
    if not facts.rdma:
        return not_run("this host has no InfiniBand, RoCE or EFA device")
    active = [port for port in facts.rdma if port.active]
    names = ", ".join(f"{port.device} ({port.link})" for port in active or facts.rdma)
    seen = Observation(
        f"{len(active)} of {len(facts.rdma)} RDMA ports are active: {names}",
        {"ports": len(facts.rdma), "active_ports": len(active)},
    )
    fatal, chosen = _needs_fabric(facts), facts.environment.get("NCCL_IB_HCA", "")
    if not active:
        return seen.problem(fatal, "launch", f"No link is up, {FALLS_BACK}", "Check with ibstat.")
    if not facts.rdma_usable:
        cause = f"/dev/infiniband is missing here or this user cannot open it, {FALLS_BACK}"
        fix = "Start with --device=/dev/infiniband, or ask Kubernetes for the RDMA resource."
        return seen.problem(fatal, "launch", cause, fix)
    if not facts.verbs.path:
        cause = f"{facts.verbs.error or 'The image has no libibverbs.so.1'}, {FALLS_BACK}"
        return seen.problem(fatal, "image", cause, "Add libibverbs1 and ibverbs-providers to it.")
    if _has_efa(facts):
        return seen.passed()  # NCCL's own NCCL_IB_ settings do not apply to it.
    if facts.environment.get("NCCL_IB_DISABLE") == "1":
        return seen.warning("launch", f"NCCL_IB_DISABLE is 1, {FALLS_BACK}", "Unset it.")
    if not matching(chosen, [port.device for port in active]):
        cause = f"NCCL_IB_HCA is {chosen}, which matches none of them, {FALLS_BACK}"
        return seen.problem(fatal, "launch", cause, "Unset it, or set it to these devices.")
    return seen.passed()


def nccl_plugin(facts: Facts) -> Finding:
    plugin, environment = facts.plugin, facts.environment
    if plugin.path and not (_has_efa(facts) and "hpcx" in plugin.path):
        return Observation(f"NCCL will load {plugin.path}", {"file": plugin.path}).passed()
    name, network = environment.get("NCCL_NET_PLUGIN", "none"), environment.get("NCCL_NET", "")
    state = f"NCCL's network plug-in does not load: {plugin.error}" if plugin.error else None
    seen = Observation(
        state or f"NCCL finds {plugin.path or 'no network plug-in'}", {"file": plugin.path}
    )
    demanded = network.lower() not in ("", "ib", "socket")
    if _has_efa(facts):
        fix = "Add aws-ofi-nccl and libfabric to the image, and set NCCL_NET_PLUGIN=ofi."
        cause = f"EFA needs the aws-ofi-nccl plug-in, {FALLS_BACK}"
        return seen.problem(_needs_fabric(facts) or demanded, "image", cause, fix)
    if demanded or name.lower() not in ("none", ""):
        asked = f"NCCL_NET is {network}" if demanded else f"NCCL_NET_PLUGIN is {name}"
        cause = f"{asked}, and the image has no such plug-in that loads."
        return seen.problem(demanded, "image", cause, "Add it to the image, or unset the variable.")
    if plugin.error and facts.torch.gpus:
        cause = "It lacks a library or a symbol, so NCCL goes on without it."
        return seen.warning("image", cause, "Add what it lacks, or remove the plug-in.")
    return not_run("no network plug-in is in use, and none is needed here")


def _has_efa(facts: Facts) -> bool:
    return any(port.driver == "efa" for port in facts.rdma)


def _needs_fabric(facts: Facts) -> bool:
    return facts.several_nodes and bool(facts.torch.cuda)
