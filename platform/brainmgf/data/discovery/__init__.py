"""Finds recordings and their sidecar files in BIDS directories."""
