"""The files that a conversion reads."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qnnconv.frontend.proto import pb
from qnnconv.frontend.reader import Model
from qnnconv.options import READ, Options, named_paths
from qnnconv.samples.input_lists import is_input_list, read_input_list

_NUMBERS_AND_TEXT = {1, 2, 3, 6, 7, 8}  # of AttributeProto's types


def source_files(model: Model, options: Options) -> dict[str, list[Path]]:
    """Those that exist, under "model" or the name of the option that leads to them."""
    found = {"model": model_files(model)}
    found |= {name: _data_files(name, path) for name, path in named_paths(options, READ).items()}
    return {name: [file for file in dict.fromkeys(files) if os.path.isfile(file)] for name, files in found.items()}  # noqa: PTH113


def model_files(model: Model) -> list[Path]:
    """The model's own file, then those of its external data."""
    if model.path is None:
        return []
    attributes = [attribute for function in model.proto.functions for attribute in _attributes(function)]
    tensors = [*_graph_tensors(model.proto.graph), *(x for each in attributes for x in _attribute_tensors(each))]
    locations = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return [model.path, *(model.path.parent / location for location in sorted(locations))]


def _data_files(option: str, path: Path) -> list[Path]:
    if option == "calibration" and is_input_list(path):
        return [path, *(file for sample in read_input_list(path) for _, file in sample)]
    return sorted(file for file in path.iterdir() if file.suffix.lower() == ".npz") if path.is_dir() else [path]


def _attributes(holder: Any) -> Iterator["pb.AttributeProto"]:
    yield from getattr(holder, "attribute_proto", ())  # a function's defaults
    for node in holder.node:
        yield from (attribute for attribute in node.attribute if attribute.type not in _NUMBERS_AND_TEXT)


def _graph_tensors(graph: "pb.GraphProto") -> Iterator["pb.TensorProto"]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    for attribute in _attributes(graph):
        yield from _attribute_tensors(attribute)


def _attribute_tensors(attribute: "pb.AttributeProto") -> Iterator["pb.TensorProto"]:
    for _, value in attribute.ListFields():
        for each in value if hasattr(value, "extend") else [value]:
            if isinstance(each, pb.TensorProto):
                yield each
            elif isinstance(each, pb.SparseTensorProto):
                yield from (each.values, each.indices)
            elif isinstance(each, pb.GraphProto):
                yield from _graph_tensors(each)
