"""Predictions and attributions from stored checkpoints."""
