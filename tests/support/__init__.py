"""Cohorts, studies and servers that several test modules use."""
