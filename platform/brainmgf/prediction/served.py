"""The MLflow loader module. Exported models store this module's path, so it must not move."""

from pathlib import Path
from typing import Any

import pandas as pd

from brainmgf.prediction.predictor import Predictor


class ServedModel:
    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor

    def predict(self, table: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        return self.predictor.predict(table, (params or {}).get("extrapolate", False))


def _load_pyfunc(path: str) -> ServedModel:
    return ServedModel(Predictor.load(Path(path)))
