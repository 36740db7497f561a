"""Choosing and reading the matrix and the modalities."""
