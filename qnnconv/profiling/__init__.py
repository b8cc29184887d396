"""Estimated cycles by layer. The SDK gives one figure for a graph, so each layer is compiled among a few others."""
