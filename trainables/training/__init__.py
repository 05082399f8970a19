"""The trainer, its inputs and its optimiser."""
