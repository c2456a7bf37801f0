"""Datasets, recipes and mixtures."""
