"""The built-in networks. `search_spaces/models.yaml` names them and lists their settings."""

import re


def is_estimator(model: str) -> bool:
    """Return whether `model` names a scikit-learn class, such as sklearn.svm:SVC, and not a file."""
    return bool(re.fullmatch(r"sklearn(\.\w+)+(?<!\.py):\w+", model))
