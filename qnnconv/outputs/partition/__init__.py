"""Splitting a model between the HTP and the CPU."""
