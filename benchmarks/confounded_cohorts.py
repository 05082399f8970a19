"""Simulated cohorts for `calibration.py`. With an effect size of 0, the target changes no edge."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

NODE_COUNT = 10
EDGE_COUNT = NODE_COUNT * (NODE_COUNT - 1) // 2


@dataclass
class SimulatedCohort:
    rng: np.random.Generator
    y_true: np.ndarray
    label_count: int = 2  # 0 for regression
    participants: np.ndarray | None = None  # None: one recording each
    families: np.ndarray | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    validation: dict[str, Any] = field(default_factory=dict)
    model: str = "ridge"
    settings: dict[str, Any] = field(default_factory=dict)
    covariates: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self.row_count = count = len(self.y_true)
        if self.participants is None:
            self.participants = np.arange(count)
        self.edges = self.rng.normal(size=(count, EDGE_COUNT))
        irrelevant_columns = {
            "hand": self.rng.choice(["left", "right"], count),
            "school": self.rng.choice(["a", "b", "c"], count),
            "height": self.rng.normal(170, 9, count).round(1),
            "income": self.rng.lognormal(3, 0.6, count).round(1),
        }
        self.columns = self.columns | {
            name: values[self.participants] for name, values in irrelevant_columns.items()
        }

    def add_offsets(self, codes: np.ndarray, scale: float) -> None:
        """Give each category a random offset of the edges."""
        self.edges += scale * self.rng.normal(size=(codes.max() + 1, EDGE_COUNT))[codes]

    def add_slope(self, values: np.ndarray, scale: float) -> None:
        self.edges += scale * np.outer(values, self.rng.normal(size=EDGE_COUNT))

    def add_effect(self, effect_size: float) -> None:
        """At size 1, a linear model's expected z is about 5 in a cohort without confounds."""
        distance = 10 * effect_size / math.sqrt(self.row_count)  # between the labels' test scores
        noise = 4 * EDGE_COUNT / self.row_count  # the squared error of the learnt direction
        norm = math.sqrt(distance**2 / 2 + math.sqrt(distance**4 / 4 + distance**2 * noise))
        values = self.y_true / self.y_true.std() / 2
        self.edges += np.outer(values, np.full(EDGE_COUNT, norm / math.sqrt(EDGE_COUNT)))

    def build_table(self) -> pd.DataFrame:
        table = {"participant": self.participants, "label": self.y_true, "task": "all"}
        return pd.DataFrame(table | self.columns).astype(str)

    def build_matrices(self) -> np.ndarray:
        matrices = np.zeros((self.row_count, NODE_COUNT, NODE_COUNT), np.float32)
        matrices[:, *np.triu_indices(NODE_COUNT, 1)] = 0.1 * self.edges
        return matrices + matrices.mT + np.eye(NODE_COUNT, dtype=np.float32)


Simulator = Callable[[np.random.Generator], SimulatedCohort]
SIMULATORS: dict[str, Simulator] = {}


def register_simulator(function: Simulator) -> Simulator:
    SIMULATORS[function.__name__.removeprefix("simulate_")] = function
    return function


def simulate_cohort(kind: str, seed: int, effect_size: float = 0) -> SimulatedCohort:
    cohort = SIMULATORS[kind](np.random.default_rng([seed, *kind.encode()]))
    cohort.add_effect(effect_size)
    return cohort


def build_sites(positive_counts: list[int], site_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels and the sites."""
    sites, indices = np.divmod(np.arange(len(positive_counts) * site_size), site_size)
    return (indices < np.array(positive_counts)[sites]).astype(int), sites


def name_sites(sites: np.ndarray) -> np.ndarray:
    return np.char.add("S", sites.astype(str))


@register_simulator
def simulate_noise(rng):
    return SimulatedCohort(rng, np.arange(60) % 2)


@register_simulator
def simulate_noise_permuted(rng):
    return SimulatedCohort(rng, np.arange(24) % 2, validation={"permutations": 39})


@register_simulator
def simulate_irrelevant_columns(rng):
    columns = {f"item_{index}": rng.normal(size=80).round(2) for index in range(30)}
    return SimulatedCohort(rng, np.arange(80) % 2, columns=columns)


@register_simulator
def simulate_numbered_sites(rng):
    y_true, sites = build_sites([8, 2, 2, 8] * 4, 10)
    cohort = SimulatedCohort(rng, y_true, columns={"site": sites + 1})
    cohort.add_offsets(sites, 0.6)
    return cohort


@register_simulator
def simulate_small_site_imbalance(rng):
    y_true, sites = build_sites([14, 6], 20)
    validation = {"repeats": 2, "permutations": 39}
    cohort = SimulatedCohort(
        rng, y_true, columns={"site": name_sites(sites)}, validation=validation
    )
    cohort.add_offsets(sites, 0.6)
    return cohort


def _simulate_site_and_motion(rng, y_true, label_count=2, participants=None):
    """Sites are assigned by participant, and motion by recording."""
    participants = np.arange(len(y_true)) if participants is None else participants
    standardised = (y_true - y_true.mean()) / y_true.std()
    sites = (rng.normal(size=len(y_true))[participants] < 0.5 * standardised).astype(int)
    motion = rng.normal(size=len(y_true)) + 0.45 * standardised
    columns = {"site": name_sites(sites), "motion": np.exp(0.3 * motion - 2).round(4)}
    cohort = SimulatedCohort(rng, y_true, label_count, participants, columns=columns)
    cohort.add_offsets(sites, 0.5)
    cohort.add_slope(motion, 0.4)
    return cohort


@register_simulator
def simulate_site_and_motion(rng):
    return _simulate_site_and_motion(rng, np.arange(160) % 2)


@register_simulator
def simulate_three_labels(rng):
    return _simulate_site_and_motion(rng, np.arange(150) % 3, 3)


@register_simulator
def simulate_numeric_target(rng):
    return _simulate_site_and_motion(rng, rng.normal(size=120).round(3), 0)


@register_simulator
def simulate_three_recordings_each(rng):
    participants = np.arange(180) // 3
    cohort = _simulate_site_and_motion(rng, participants % 2, participants=participants)
    cohort.add_offsets(participants, 0.5)
    return cohort


@register_simulator
def simulate_nonlinear_age(rng):
    y_true = np.arange(120) % 2
    extreme_ages = np.where(
        np.arange(120) % 4 == 1, rng.uniform(10, 25, 120), rng.uniform(55, 70, 120)
    )
    ages = np.where(y_true, extreme_ages, rng.uniform(22, 58, 120)).round(1)
    cohort = SimulatedCohort(rng, y_true, columns={"age": ages})
    cohort.add_slope(((ages - 40) / 25) ** 2, 1)
    return cohort


@register_simulator
def simulate_top_coded_age(rng):
    ages = np.linspace(20, 89, 80).round(1)
    y_true = (ages + rng.normal(0, 25, 80) > 54).astype(int)
    cohort = SimulatedCohort(rng, y_true, columns={"age": [*map(str, ages[:-1]), "89+"]})
    cohort.add_slope((ages - 54) / 20, 0.7)
    return cohort


@register_simulator
def simulate_scanner_drift(rng):
    y_true = np.arange(120) % 2
    times = rng.normal(size=120) + 1.5 * y_true
    dates = np.datetime64("2021-01-01") + (200 * times).astype(int)
    cohort = SimulatedCohort(rng, y_true, columns={"scan_date": dates.astype(str)})
    cohort.add_slope(times, 0.5)
    return cohort


@register_simulator
def simulate_scanner_upgrade(rng):
    days = rng.integers(0, 900, 160)
    is_upgraded = (days > 350).astype(int)
    y_true = (rng.random(160) < 0.2 + 0.55 * is_upgraded).astype(int)
    dates = np.datetime64("2021-01-01") + days
    cohort = SimulatedCohort(rng, y_true, columns={"scan_date": dates.astype(str)})
    cohort.add_offsets(is_upgraded, 1)
    return cohort


@register_simulator
def simulate_recording_length(rng):
    """A shorter recording's edges are noisier, and shrunk further."""
    y_true = np.arange(100) % 2
    lengths = np.where(rng.random(100) < 0.2 + 0.6 * y_true, 118, 146)
    cohort = SimulatedCohort(rng, y_true, columns={"length": lengths})
    cohort.edges *= np.sqrt(146 / lengths)[:, None]
    cohort.add_slope(lengths == 118, 0.5)
    return cohort


@register_simulator
def simulate_interaction(rng):
    """Neither site nor sex alone predicts the label."""
    y_true, cells = build_sites([23, 7, 7, 23], 30)
    columns = {"site": name_sites(cells // 2), "sex": np.array(["f", "m"])[cells % 2]}
    cohort = SimulatedCohort(rng, y_true, columns=columns)
    cohort.add_offsets(cells, 0.5)
    return cohort


def _simulate_many_confounds(rng, row_count, column_count, shift):
    y_true = np.arange(row_count) % 2
    values = rng.normal(size=(column_count, row_count)) + shift * y_true
    columns = {f"item_{index}": column.round(2) for index, column in enumerate(values)}
    cohort = SimulatedCohort(rng, y_true, columns=columns)
    for column in values:
        cohort.add_slope(column, 0.3)
    return cohort


@register_simulator
def simulate_weak_confounds(rng):
    return _simulate_many_confounds(rng, 150, 15, 0.3)


@register_simulator
def simulate_too_many_columns(rng):
    return _simulate_many_confounds(rng, 36, 30, 0.7)


@register_simulator
def simulate_twins(rng):
    families = np.repeat(np.arange(45), [2] * 35 + [1] * 10)
    cohort = SimulatedCohort(rng, families % 2, families=families)
    cohort.add_offsets(families, 1)
    return cohort


@register_simulator
def simulate_siblings_at_held_out_sites(rng):
    families = np.arange(120) // 3
    columns = {"site": name_sites(families // 10)}
    validation = {"folds": "leave_one_out", "group_by": "site"}
    cohort = SimulatedCohort(rng, families % 2, 2, None, families, columns, validation)
    cohort.add_offsets(families, 1)
    return cohort


def _simulate_paired(rng, y_true, participants, offset_scale):
    cohort = SimulatedCohort(rng, y_true, participants=participants, validation={"repeats": 2})
    cohort.add_offsets(participants, offset_scale)
    return cohort


@register_simulator
def simulate_paired(rng):
    return _simulate_paired(rng, np.arange(28) % 2, np.arange(28) // 2, 1.5)


@register_simulator
def simulate_paired_without_offsets(rng):
    return _simulate_paired(rng, np.arange(60) % 2, np.arange(60) // 2, 0)


@register_simulator
def simulate_half_paired(rng):
    participants = np.r_[np.arange(40) // 2, np.arange(20, 40)]
    return _simulate_paired(rng, np.arange(60) % 2, participants, 0.5)


@register_simulator
def simulate_paired_with_order_effect(rng):
    y_true, participants = np.arange(60) % 2, np.arange(60) // 2
    sessions = y_true ^ (participants < 7)
    cohort = _simulate_paired(rng, y_true, participants, 1)
    cohort.columns["session"] = np.array(["first", "second"])[sessions]
    cohort.add_offsets(sessions, 0.5)
    return cohort


@register_simulator
def simulate_leave_one_out(rng):
    return SimulatedCohort(rng, np.arange(20) % 2, validation={"folds": "leave_one_out"})


@register_simulator
def simulate_numeric_leave_one_out(rng):
    y_true = rng.normal(size=24).round(3)
    return SimulatedCohort(rng, y_true, 0, validation={"folds": "leave_one_out"})


@register_simulator
def simulate_adjusted_on_controls(rng):
    y_true, sites = build_sites([6, 12, 18, 24], 30)
    cohort = SimulatedCohort(rng, y_true, columns={"site": name_sites(sites)})
    cohort.add_offsets(sites, 0.6)
    cohort.covariates, cohort.settings = ("site",), {"adjust": "regress", "adjust_on": "0"}
    return cohort


@register_simulator
def simulate_adjusted_sparse_counts(rng):
    y_true = np.arange(80) % 2
    ages, motion = (rng.normal(size=(2, 80)) + 1.2 * y_true).round(3)
    cohort = SimulatedCohort(rng, y_true, columns={"age": 40 + 8 * ages, "motion": motion})
    cohort.edges = (rng.random(cohort.edges.shape) < 0.1) * np.abs(4 + cohort.edges)
    cohort.model, cohort.covariates = "sklearn.ensemble:RandomForestClassifier", ("age", "motion")
    cohort.settings = {"adjust": "regress", "n_estimators": 5}
    return cohort
