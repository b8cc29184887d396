"""Recognising written-out activations."""

from qnnconv.graph.rewrite import Rules

rules = Rules()
