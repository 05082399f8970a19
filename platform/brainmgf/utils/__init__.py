"""File, process and terminal utilities that are independent of studies."""
