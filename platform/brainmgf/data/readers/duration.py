"""The option `duration`: the same amount of usable signal from every recording."""

from brainmgf.data.readers.signal import RecordingTooShortError


def get_duration_slice(duration: float | None, sample_count: int, rate: float, unit: str) -> slice:
    """Return the slice of the first `duration`, in `unit`, of the usable samples.

    `sample_count` is the number that remains after the crop, bad spans and scrubbing.
    """
    required_count = sample_count if duration is None else round(duration * rate)
    if required_count > sample_count:
        raise RecordingTooShortError(
            f"has {sample_count / rate:g} usable {unit}, too few for the duration"
        )
    return slice(0, required_count)


def describe_duration(duration: float | None) -> list[str]:
    return [f"limited to the first {duration:g} usable seconds"] if duration else []
