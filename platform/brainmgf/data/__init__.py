"""Cohort tables and recordings."""
