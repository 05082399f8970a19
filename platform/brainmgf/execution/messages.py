"""Messages between the driver, the Tune process and the workers."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:  # the command line imports this module before it needs NumPy
    from brainmgf.execution.jobs import JobResult

Device = Literal["auto", "cpu", "cuda"]


@dataclass(frozen=True)
class ExecutionOptions:
    """The values of --address, --workers and --device."""

    address: str | None = None
    workers: int | None = None
    device: Device = "auto"


@dataclass(frozen=True)
class WorkerInfo:
    """The result of a worker's startup checks."""

    node_name: str
    node_id: str = ""
    gpu_name: str = ""
    gpu_error: str = ""
    version_error: str = ""


@dataclass(frozen=True)
class LogMessage:
    """Text that the driver prints immediately. A warning is also returned with the tables."""

    text: str
    is_warning: bool = False


Report = list[tuple[str, "JobResult"]]  # (job id, result)
Message = Report | LogMessage
