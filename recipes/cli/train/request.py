"""What the `train` command sends to its ranks."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .config import Config


@dataclass(frozen=True)
class JobRequest:
    config: Config
    out: Path
    profile: str | None
    repeated_record: dict[str, Any] | None
    """With --from-record, that run's record. The data must match it."""
    gpu_count: int | None = None
    """How many of a node's GPUs the run may use."""
    until: int | None = None
    """The step after which the recorded run went on with other options."""
