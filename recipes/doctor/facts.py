"""What the doctor knows of a place. Plain data, so that any machine can be judged in a test."""

from dataclasses import dataclass, field

from ..network import RdmaPort


@dataclass(frozen=True)
class ProbedGpu:
    name: str
    capability: tuple[int, int]
    error: str | None = None
    """Of a real kernel launch, which is tried on the first card of each kind."""


@dataclass(frozen=True)
class Torch:
    version: str | None = None
    """None if it does not import."""
    file: str = ""
    cuda: str | None = None
    architectures: tuple[str, ...] = ()
    gpus: tuple[ProbedGpu, ...] = ()
    cuda_error: str | None = None
    error: str | None = None
    """How it raised, crashed or hung, apart from CUDA's own errors."""
    output: str = ""


@dataclass(frozen=True)
class Library:
    path: str | None = None
    """Of the real file. None if it does not load."""
    error: str | None = None
    """None if it loads, or is simply not there."""


@dataclass(frozen=True)
class Driver:
    version: str | None = None
    """Of the host's kernel module."""
    library: Library = Library()
    cuda: tuple[int, int] | None = None
    """The newest that the library supports."""
    devices: int = 0
    folder_not_on_path: str | None = None
    """A folder where a cluster mounts the driver, which has it."""


@dataclass(frozen=True)
class Folder:
    path: str
    variable: str
    """The one that moves it."""
    holds_code: bool = False
    error: str | None = None
    """Why a file cannot be written there."""
    read_only: bool = False
    noexec: bool = False
    in_image: bool = False
    filled: bool = False
    total_mib: int = 0
    free_mib: int = 0


@dataclass(frozen=True)
class Shadow:
    module: str
    source: str
    """~/.local, PYTHONPATH or the working directory."""
    file: str


@dataclass(frozen=True)
class Facts:
    torch: Torch
    shared_memory: Folder
    scratch: Folder
    caches: tuple[Folder, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)
    driver: Driver = Driver()
    compiler: str | None = None
    uid: int = 0
    user: str | None = None
    shadows: tuple[Shadow, ...] = ()
    memlock: int | None = None
    """In bytes. None if there is no limit, or the process is exempt."""
    host: str = ""
    host_addresses: tuple[str, ...] = ()
    interfaces: dict[str, list[str]] = field(default_factory=dict)
    rdma: tuple[RdmaPort, ...] = ()
    rdma_usable: bool = False
    """This user can open a device in /dev/infiniband."""
    verbs: Library = Library()
    plugin: Library = Library()

    @property
    def several_nodes(self) -> bool:
        counts = (self.environment.get(name, "") for name in ("PET_NNODES", "SLURM_JOB_NUM_NODES"))
        return next(filter(None, counts), "1") != "1"
