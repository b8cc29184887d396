"""Merging and cancelling ops that only move values."""

from qnnconv.graph import Tensor
from qnnconv.graph.rewrite import Rules

merges = Rules()


@merges("Reshape")
def merge_reshapes(reshape: Tensor) -> Tensor:
    return reshape.inputs[0].reshape(reshape.shape)


@merges("Transpose")
def merge_transposes(transpose: Tensor) -> Tensor:
    return transpose.inputs[0].transpose(transpose.params["perm"])
