"""Kernel ridge and logistic regression on edges."""
