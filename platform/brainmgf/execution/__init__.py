"""Runs jobs: batching, dispatch, and Ray Tune in a subprocess."""
