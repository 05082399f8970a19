"""Statistical tests on cross-validated predictions."""
