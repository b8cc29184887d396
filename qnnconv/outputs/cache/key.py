"""The hash that an entry is kept under."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qnnconv.errors import QnnconvError
from qnnconv.frontend.reader import Model
from qnnconv.frontend.registry import REGISTERED, STANDARD_BUILDERS, entry_points
from qnnconv.options import TYPES, WRITTEN, Options, named_paths
from qnnconv.sdk.locate import Sdk

_WITHOUT_EFFECT = ("cache", "progress")
_LIBRARIES = ("numpy", "onnx", "onnxruntime")  # they fold constants and give the values that SNRs are measured by
_LIBRARY_ENDS = 2**16  # bytes


class Uncacheable(Exception):
    """Something that decides the result cannot be hashed, or the conversion has effects that no entry holds."""


def cache_key(model: Model, options: Options, sources: Mapping[str, list[Path]], sdk: Sdk) -> str:
    """Where the files lie is no part of it, so that a cache serves any checkout on any machine."""
    if options.verbose or named_paths(options, WRITTEN).keys() - {"output", "report"}:
        raise Uncacheable
    parts = {name: getattr(options, name) for name in TYPES if name not in _WITHOUT_EFFECT}
    parts |= {name: [_file_hash(file) for file in files] for name, files in sources.items()}
    if not all(files for name, files in sources.items() if name != "model"):
        raise Uncacheable  # the conversion will say what is missing
    if model.path is None:
        parts["model"] = hashlib.sha256(model.proto.SerializeToString(deterministic=True)).hexdigest()
    parts["output"] = Path(options.output or "").suffix.lower()
    parts["report"] = options.reports_html  # then the result has figures for each layer
    parts["sdk"] = [sysconfig.get_platform(), _library_hash(sdk.library("QnnHtp"))]
    parts["packages"], parts["versions"] = _installed(tuple(sys.path))
    if has_plug_ins():
        parts["graph"] = _graph_hash(model, options)
    elif any(builder.__module__.partition(".")[0] not in parts["packages"] for builder in list(REGISTERED.values())):
        raise Uncacheable  # the calling program has registered a builder
    return hashlib.sha256(json.dumps(parts, default=_spelt_out).encode()).hexdigest()


def has_plug_ins() -> bool:
    """Whether builders other than ours are installed. If so, making a key runs them."""
    return any(entry.module != STANDARD_BUILDERS for entry in entry_points(tuple(sys.path)))


def _graph_hash(model: Model, options: Options) -> str:
    """What the builders make of the model. A plug-in may read any module, file or variable, so only this covers it."""
    from qnnconv.frontend.translate import translate

    try:
        graph = translate(model, options)
    except QnnconvError:
        raise Uncacheable from None  # the conversion will report it, or leave those nodes on the CPU
    numbers = {x: number for number, x in enumerate(graph.order([*graph.inputs, *graph.outputs]))}
    digest = hashlib.sha256(json.dumps(graph.notes).encode())
    for x in numbers:
        facts = [x.op, x.name, x.shape, x.dtype, x.params, x.encoding, [numbers[each] for each in x.inputs]]
        digest.update(json.dumps([facts, x.value if x.is_constant else None], default=_spelt_out).encode())
    return digest.hexdigest()


def _spelt_out(value: Any) -> Any:
    """What stands in the key for a value that JSON lacks."""
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return vars(value)
    if hasattr(value, "kind") and hasattr(value, "itemsize"):  # a dtype
        return str(value)
    if hasattr(value, "tobytes") and hasattr(value, "dtype") and not value.dtype.hasobject:
        return {"array": [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()]}
    raise Uncacheable  # such as a generator of samples


def _file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _library_hash(path: Path) -> list[Any]:
    """Its size and ends, which hold the linker's build ID and the place of every section. The whole is 100 MB."""
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(_LIBRARY_ENDS)
        file.seek(max(size - _LIBRARY_ENDS, 0))
        return [size, hashlib.sha256(head + file.read()).hexdigest()]


@functools.lru_cache(1)
def _installed(search_path: tuple[str, ...]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Our own source and that of every package of builders, as code changes more often than version numbers do."""
    entries = entry_points(search_path)
    names = sorted({"qnnconv", *(entry.module.partition(".")[0] for entry in entries)})
    versions: dict[str, Any] = {"entry points": sorted((entry.name, entry.value) for entry in entries)}
    for library in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    return {name: _source_hash(name) for name in names}, versions


def _source_hash(name: str) -> list[str]:
    spec = importlib.util.find_spec(name)
    if spec is None:
        raise Uncacheable
    folders = spec.submodule_search_locations
    files = [file for folder in folders for file in Path(folder).rglob("*.py")] if folders else [Path(str(spec.origin))]
    return [hashlib.sha256(file.read_bytes()).hexdigest() for file in sorted(files, key=str)]
