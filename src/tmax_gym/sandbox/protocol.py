"""What every backend provides. The terminal and grading are written once, against this.

Nothing here assumes that a sandbox shares a disk, or a machine, with its caller.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from tmax_gym.images.model import Image
from tmax_gym.tasks.files import File
from tmax_gym.tasks.model import Limits, Task

# Where a backend puts `SandboxSpec.support_files`, read-only.
SUPPORT_FOLDER = "/.tmax-gym"
# The folders that `Sandbox.run` can make private. They, and /logs, cannot be removed from inside.
TESTS_FOLDER = "/tests"
VERIFIER_LOGS_FOLDER = "/logs/verifier"

TERMINAL_ROWS, TERMINAL_COLUMNS = 40, 160
MAX_COLLECTED_BYTES = 1 << 20

LimitName = Literal["cpus", "memory", "disk", "processes"]
# "kernel": it cannot be passed. "sampled": it is watched, and passing it gets processes killed.
Enforcement = Literal["kernel", "sampled", "none"]


@dataclass(frozen=True)
class Process:
    argv: Sequence[str]
    cwd: str = "/"  # Made if it is missing.
    env: Mapping[str, str] = field(default_factory=dict)  # HOME and PATH get defaults.
    user: str = ""  # "name", "uid", "name:group" or "uid:gid". Empty means root.


@dataclass(frozen=True)
class SandboxSpec:
    image: Image
    main: Process  # Runs as PID 1, on the terminal. The sandbox lives as long as it does.
    limits: Limits = field(default_factory=Limits)
    network: bool = False
    allowed_networks: Sequence[str] = ()  # Private IPv4 ranges that the network may reach.
    support_files: Sequence[File] = ()


@dataclass(frozen=True)
class Private:
    """Folders that one process sees, and that nothing else in the sandbox can read or write."""

    folders: Mapping[str, Sequence[File]]  # The files are laid over what the image has there.
    collect: Sequence[str] = ()  # Files directly in those folders, to be returned afterwards.


@dataclass(frozen=True)
class Result:
    exit_code: int | None  # None if the process timed out, or could not start.
    output: bytes  # Standard output and error. Of a long one, only the start and the end.
    timed_out: bool = False
    # Plain files only, each cut at MAX_COLLECTED_BYTES. Links are never followed.
    collected: Mapping[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class Usage:
    peak_ram_mb: float  # Without the file cache.
    peak_disk_mb: float  # What was written on top of the image.
    limits_hit: Mapping[LimitName, int]  # Each count grows when that limit stops something.


class Sandbox(Protocol):
    """A running container. It ends when it is closed or dropped, or when this process dies.

    Every method but `close` raises SandboxError once the sandbox was lost to anything outside it.
    """

    @property
    def terminal(self) -> int:
        """A non-blocking descriptor for the main process's terminal. It ends with that process."""

    @property
    def enforced(self) -> Mapping[LimitName, Enforcement]: ...

    def run(self, process: Process, timeout: float, private: Private | None = None) -> Result:
        """Run a process beside the main one, with no input. What it started ends with it.

        What happened inside may keep it from starting: that is a Result, not an error.
        """

    def put(self, folder: str, files: Sequence[File]) -> None:
        """Write files, as root. Links in the sandbox never lead out of it."""

    def usage(self, exact: bool = False) -> Usage:
        """Peaks so far. Unless `exact`, the call is cheap and the disk reading may lag."""

    def close(self) -> None:
        """Start removing the sandbox, without waiting. Closing twice is harmless."""


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    def prepare(self, task: Task) -> Image:
        """Pull or build the task's image if need be.

        Raises UnsupportedTaskError if this backend cannot run the task faithfully here,
        TaskError if the image is broken, and SandboxError if the machine is at fault.
        """

    def start(self, spec: SandboxSpec) -> Sandbox:
        """Safe to call from several threads.

        Raises TaskError if the image lacks the program or user, else SandboxError.
        """
