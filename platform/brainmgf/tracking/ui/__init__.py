"""The MLflow UI for one study."""
