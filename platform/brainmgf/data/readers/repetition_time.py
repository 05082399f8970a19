"""The repetition time of an image or a series, which the file and the study must agree on."""

import math

from brainmgf.data.readers.signal import UnreadableFileError

_RELATIVE_TOLERANCE = 0.01


def resolve_repetition_time(sidecar_value: object, t_r: float | None) -> float | None:
    """Return the seconds per volume: `sidecar_value` if there is one, else the study's `t_r`."""
    if sidecar_value is None:
        return t_r
    if not isinstance(sidecar_value, int | float) or not 0 < sidecar_value < math.inf:
        raise UnreadableFileError(
            f"its sidecar gives the repetition time {sidecar_value!r}. Write a positive number of "
            "seconds there, without quotes."
        )
    if t_r and abs(sidecar_value / t_r - 1) > _RELATIVE_TOLERANCE:
        raise UnreadableFileError(
            f"its sidecar gives a repetition time of {sidecar_value:g} s, and the study {t_r:g} s. "
            f"Remove t_r, or correct the sidecar."
        )
    return float(sidecar_value)
