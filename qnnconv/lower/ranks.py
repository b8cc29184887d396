"""Bringing ops within the ranks that the HTP takes. A scalar is sent as [1]."""

from qnnconv.graph.rewrite import Rules

rules = Rules()
