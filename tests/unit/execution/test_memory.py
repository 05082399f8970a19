import pytest

from brainmgf.execution.memory import MemoryMonitor


@pytest.mark.parametrize(
    ("gibibytes", "expected"),
    [
        ([0.4, 1.3, 0.5, 1.3], None),
        ([0.4, 0.9, 1.5], "memory grew from 0.4 to 1.5 GiB"),
        ([6, 11], None),
        ([6, 11, 13], "memory grew from 6.0 to 13.0 GiB"),
    ],
)
def test_growth_must_exceed_both_the_baseline_and_one_gibibyte(gibibytes, expected):
    monitor = MemoryMonitor()
    *earlier, last = [monitor.check_growth(int(size * 2**30)) for size in gibibytes]
    assert not any(earlier) and last == expected
