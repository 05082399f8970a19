"""A simulated cohort with PsiConnect's shape, for trying the product without data."""

import numpy as np
import pandas as pd

from brainmgf.config.schema import Modality
from brainmgf.data.readers.layout import Table, interpret_table
from brainmgf.data.readers.signal import Signal

VERSION = 1
PARTICIPANT_COUNT = 65
TASKS = ("meditation", "rest")
LABELS = ("baseline", "psilocybin")
SHAPES = {"eeg": (2000, 64), "fmri": (450, 200)}  # samples x nodes
_SECONDS_PER_SAMPLE = {"eeg": 1 / 500, "fmri": 0.91}
_SOURCE_COUNT, _PARTICIPANT_SD, _NOISE_SD = 12, 0.6, 3.0
_EFFECT_SIZE, _RESPONSE_SD = (
    0.25,
    1.1,
)  # of the drug's shift of the mixing matrix, per session
_NO_SECOND_SESSION = {15, 23, 63}
_NO_SECOND_EEG = {10, 43, 46, 62}
_NO_FIRST_EEG = {33, 34}


def build_simulated_table() -> pd.DataFrame:
    rows = []
    for participant in range(PARTICIPANT_COUNT):
        for dose, label in enumerate(LABELS[: 1 if participant in _NO_SECOND_SESSION else 2]):
            for task in TASKS:
                files = {m: f"{m}_{participant}_{dose}_{task}.simulated" for m in SHAPES}
                if participant in (_NO_SECOND_EEG if dose else _NO_FIRST_EEG):
                    files["eeg"] = ""
                rows.append(
                    {"participant": f"sim-{participant + 1:02}", "label": label, "task": task}
                    | files
                )
    return pd.DataFrame(rows)


def simulate_signal(name: str, options: Modality) -> Signal:
    """Mix shared sources with a participant-specific matrix, which the drug shifts.

    A session's response is drawn independently per modality, so the modalities are complementary.
    """
    modality, participant, dose, task = name.removesuffix(".simulated").split("_")
    (sample_count, node_count), modality_index = SHAPES[modality], list(SHAPES).index(modality)
    mean_mixing, shift, *task_mixings = np.random.default_rng([1, modality_index]).normal(
        size=(4, _SOURCE_COUNT, node_count)
    )
    participant_mixing = np.random.default_rng([2, modality_index, int(participant)]).normal(
        size=mean_mixing.shape
    )
    random = np.random.default_rng(
        [3, modality_index, int(participant), int(dose), TASKS.index(task)]
    )
    response = int(dose) + _RESPONSE_SD * random.normal()
    mixing = (
        mean_mixing
        + _PARTICIPANT_SD * participant_mixing
        + 0.2 * task_mixings[TASKS.index(task)]
        + _EFFECT_SIZE * response * shift
    )
    series = random.normal(size=(sample_count, _SOURCE_COUNT)) @ mixing
    options = options.model_copy(update={"t_r": options.t_r or _SECONDS_PER_SAMPLE[modality]})
    return interpret_table(Table(series + _NOISE_SD * random.normal(size=series.shape)), options)
