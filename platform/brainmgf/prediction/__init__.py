"""Prediction on new recordings with a trained variant, independently of its study's store."""
