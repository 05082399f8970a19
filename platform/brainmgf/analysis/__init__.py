"""Statistics and data frames computed from stored results."""
