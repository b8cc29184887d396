"""Inputs to try a model on, from the user or made up, and the measure of how close two results are."""
