"""Scoring a model on a text, and a run's verdict and report."""
