"""Scoring a model on held-out examples."""
