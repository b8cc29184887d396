"""The files that a conversion reads."""

import os
from pathlib import Path

from qnnconv.frontend.reader import Model
from qnnconv.frontend.weights import external_tensors
from qnnconv.options import READ, SAMPLES, Options, named_paths
from qnnconv.samples.input_lists import is_input_list, read_input_list
from qnnconv.samples.reading import sample_files


def source_files(model: Model, options: Options) -> dict[str, list[Path]]:
    """The files that exist, under "model" or the name of the option that leads to them."""
    return {"model": _existing(model_files(model))} | option_files(options)


def option_files(options: Options) -> dict[str, list[Path]]:
    found = {name: data_files(name, path) for name, path in named_paths(options, READ).items()}
    # A constant that was read from a file is mapped, and so knows its file.
    if mapped := [Path(file) for value in options.constants.values() if (file := getattr(value, "filename", None))]:
        found["files of constants"] = mapped
    return {name: _existing(files) for name, files in found.items()}


def _existing(files: list[Path]) -> list[Path]:
    return [file for file in dict.fromkeys(files) if os.path.isfile(file)]  # noqa: PTH113


def model_files(model: Model) -> list[Path]:
    """The model's own file, then those of its external data."""
    if model.path is None:
        return []
    tensors = external_tensors(model.proto)
    locations = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return [model.path, *(model.path.parent / location for location in sorted(locations))]


def data_files(option: str, path: Path) -> list[Path]:
    """The files that an option leads to by this path."""
    if option in SAMPLES and is_input_list(path):
        return [path, *(file for sample in read_input_list(path) for _, file in sample)]
    return sample_files(path) if path.is_dir() else [path]
