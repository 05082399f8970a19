"""Graphs derived from recordings, and the checks that compare them across a cohort."""
