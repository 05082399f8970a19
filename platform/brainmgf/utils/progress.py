"""Progress bars."""

import contextlib
import sys

from tqdm import tqdm


def is_in_notebook() -> bool:
    return "ipykernel" in sys.modules


def get_redraw_interval() -> float:
    """Return the seconds between redraws of a bar: longer if stderr is a log file."""
    return 0.2 if sys.stderr.isatty() or is_in_notebook() else 20


class Progress:
    """A tqdm bar of fits on stderr. A closed stderr does not interrupt training."""

    def __init__(self, name: str) -> None:
        self.name, self.submitted_count, self.completed_count = name, 0, 0
        self._bar: tqdm | None = None
        self._has_logged = False

    def log_message(self, text: str) -> None:
        """Print a line above the bar."""
        self._has_logged = True
        with contextlib.suppress(OSError):
            tqdm.write(text, sys.stderr)
            sys.stderr.flush()

    def update_bar(self, unsubmitted_count: int) -> None:
        """The bar appears after the first message, which states where the sweep trains."""
        if not self.submitted_count or not (self._has_logged or self.completed_count):
            return
        total = self.submitted_count + unsubmitted_count
        with contextlib.suppress(OSError):
            if self._bar is None:
                self._bar = tqdm(
                    desc=self.name,
                    total=total,
                    unit="fit",
                    mininterval=get_redraw_interval(),
                    miniters=0,
                    smoothing=0,  # the mean rate, since fits complete in bursts
                )
            self._bar.total = total
            self._bar.update(self.completed_count - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            with contextlib.suppress(OSError):
                self._bar.close()
