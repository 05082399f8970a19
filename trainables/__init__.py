"""Models, the trainer and metrics. They take arrays and return results."""
