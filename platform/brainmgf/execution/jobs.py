"""The three types of job that a worker runs, and their results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

import numpy as np

from brainmgf.planning.outcome import PermutationResult
from trainables.types import Data, Fit, Result, Weights

_ATTRIBUTION_COST_RATIO = 1 / 20  # to the cost of training


@dataclass
class AttributionResult:
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    error: str = ""


JobResult = Result | AttributionResult | PermutationResult


@dataclass(eq=False, kw_only=True)
class Job(ABC):
    id: str
    cost: float = 1  # approximate, and relative to other jobs
    variant: str = ""
    description: str = ""  # task, fold and searched settings, for messages
    prefers_gpu: bool = False
    cache_key: Hashable = None  # equal for jobs that reuse a worker's cache when run in sequence
    crash_count: int = 0  # worker crashes for which this job was the only candidate

    @property
    def needs_network(self) -> bool:
        """Whether this job, or a subjob of it, runs a neural network."""
        return self.prefers_gpu

    @abstractmethod
    def create_failure(self, error: str) -> JobResult:
        """Return a failed result of this job's result type."""


@dataclass(eq=False, kw_only=True)
class TrainingJob(Job):
    fit: Fit
    keep_weights: bool = True
    trains_network: bool = False  # directly or through subfits
    parent: TrainingJob | None = None  # the submitted job, if this is a subjob

    @property
    def needs_network(self) -> bool:
        return self.prefers_gpu or self.trains_network

    def create_failure(self, error: str) -> Result:
        return Result("failed", error=error)

    def create_subjobs(self, fits: list[Fit]) -> list[TrainingJob]:
        """Return the jobs for the subfits of `self.fit`, or for it resumed with their results."""
        return [
            replace(self, fit=fit, parent=self)
            if fit.subfit_results is not None
            else TrainingJob(
                id=f"{self.id} {fit.id}",
                cost=self.cost / len(fits),
                variant=self.variant,
                description=f"{self.description}, graph expert",
                prefers_gpu=True,
                fit=fit,
                parent=self,
            )
            for fit in fits
        ]


@dataclass(eq=False, kw_only=True)
class AttributionJob(Job):
    """Computes the edge attributions of a trained fit."""

    fit: Fit
    weights: Weights

    @classmethod
    def from_training_job(cls, job: TrainingJob, weights: Weights) -> AttributionJob:
        return cls(
            id=f"explain {job.id}",
            cost=job.cost * _ATTRIBUTION_COST_RATIO,
            variant=job.variant,
            description=job.description,
            prefers_gpu=job.prefers_gpu,
            cache_key=job.cache_key,
            fit=job.fit,
            weights=weights,
        )

    def create_failure(self, error: str) -> AttributionResult:
        return AttributionResult(error=error)


@dataclass(eq=False, kw_only=True)
class PermutationJob(Job):
    """Computes all permutation scores of a closed-form model."""

    compute_scores: Callable[[Data], list[float]]

    def create_failure(self, error: str) -> PermutationResult:
        return PermutationResult(error=error)
