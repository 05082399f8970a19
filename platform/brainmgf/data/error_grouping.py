"""Merge the errors that many files share into one message."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from brainmgf.errors import format_truncated_list

_MAX_SEPARATE_MESSAGES = 3


def group_errors(causes: Mapping[Path, str] | Mapping[str, str]) -> list[str]:
    """Return `LOCATION: cause` messages. Merge many causes that differ only in their numbers."""
    groups = defaultdict(list)
    for location, cause in causes.items():
        groups[re.sub(r"\d+", "", cause)].append((location, cause))
    messages = []
    for (location, cause), *others in groups.values():
        if len(others) < _MAX_SEPARATE_MESSAGES:
            messages += [
                f"{location}: {cause}",
                *(f"{location}: {cause}" for location, cause in others),
            ]
        else:
            names = format_truncated_list((Path(other).name for other, _ in others), 5)
            messages.append(f"{location}: {cause} The same goes for {len(others)} more: {names}.")
    return messages
