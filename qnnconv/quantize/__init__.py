"""Quantizing a float model."""
