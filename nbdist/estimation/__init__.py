"""Predicts a training step's peak memory without running it on a GPU."""
