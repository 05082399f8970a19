"""Readers of recordings, and the signal processing that they share."""
