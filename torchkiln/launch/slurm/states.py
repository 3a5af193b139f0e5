"""What `scontrol show job` says of a job. Accounting may be off, so `sacct` is never asked."""

import re

from torchkiln.launch.ending import TIME_IS_UP, Ending
from torchkiln.launch.watching import Running, State, Waiting

_NEVER_STARTS = {
    "PartitionNodeLimit": "Ask for fewer nodes, or set slurm.partition to a larger one.",
    "PartitionTimeLimit": "Ask for less time, or set slurm.partition to one that allows it.",
    "PartitionConfig|BadConstraints": "Compare the nodes and GPUs with `sinfo -o '%P %D %G %f'`.",
    "Invalid(Account|QOS)|(Account|QOS)NotAllowed": "Check slurm.account and slurm.qos.",
    r"(QOS|Assoc)Max\w+PerJob\w*|QOSMin\w+": "Ask for what `sacctmgr show qos` allows.",
    "DependencyNeverSatisfied": "Take the dependency out of slurm.options.",
}
_ENDS = {
    "BOOT_FAIL": "A node failed to boot. Run it again.",
    "CANCELLED": "Somebody cancelled the job.",
    "DEADLINE": "Slurm dropped the job at its deadline.",
    "FAILED": "",
    "NODE_FAIL": "Slurm lost a node. `sinfo -R` says why; run the job again.",
    "OUT_OF_MEMORY": "It ran out of memory. Ask for more with --mem in slurm.options.",
    "PREEMPTED": "Slurm preempted the job. Give it --restarts, or set slurm.qos.",
}


def state_of(record: str) -> State:
    pairs = re.findall(r"(?<!\S)(JobState|Reason|ExitCode|Partition|Restarts)=(\S*)", record)
    fields = dict(reversed(pairs))  # the first of each, since a comment or a path may follow
    state, reason = fields.get("JobState", ""), fields.get("Reason", "None").rstrip(",")
    if state in ("PENDING", "CONFIGURING", "REQUEUED"):
        text = f"Slurm gives the reason {reason}" if reason != "None" else "Slurm has it queued"
        for pattern, fix in _NEVER_STARTS.items():
            if re.fullmatch(pattern, reason):  # of several partitions, the reason names one
                return Waiting(text, fix, permanent="," not in fields.get("Partition", ""))
        return Waiting(text)
    if state == "COMPLETED":
        return Ending()
    if state == "TIMEOUT":
        return TIME_IS_UP
    if state in _ENDS:
        status, signal = map(int, fields.get("ExitCode", "1:0").split(":"))
        return Ending(status or (128 + signal if signal else 1), remark=_ENDS[state])
    if state == "COMPLETING" and fields.get("Restarts", "0") != "0":  # it may have been requeued
        return Waiting("Slurm is clearing up after its last start")
    return Running(fields.get("Restarts"))
