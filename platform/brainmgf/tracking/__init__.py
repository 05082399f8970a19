"""MLflow storage, and the results directory that refers to it."""
