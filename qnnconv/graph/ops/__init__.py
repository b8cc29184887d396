"""The table of ops: each one's result shape, its values in numpy, its traits and its name in QNN."""

from qnnconv.graph.ops import traits  # noqa: F401
from qnnconv.graph.ops.definition import OPS, Kind, OpDef, Trait, ops_with

__all__ = ["OPS", "Kind", "OpDef", "Trait", "ops_with"]
