"""Reading jobs.toml: each [[job]] table, under [defaults], times its SoCs and precisions."""

import contextlib
import dataclasses
import itertools
import re
import tomllib
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from qnnconv.errors import UsageError
from qnnconv.jobs.values import read_table
from qnnconv.options import READ, TYPES, WRITTEN, Options
from qnnconv.sdk.chips import find_soc

FORMAT = 1
_AXES = ("soc", "precision")
_PLAIN_NAME = re.compile(r'[^\x00-\x20\x7f-\x9f/\\:*?"<>|.][^\x00-\x1f\x7f-\x9f/\\:*?"<>|]*')  # on Windows too


@dataclasses.dataclass(frozen=True)
class Job:
    """The fields after `options` are manifest keys, as are those of `Options`."""

    name: str
    model: Path
    options: Options
    max_time_ms: float | None = None
    max_size_mb: float | None = None
    max_regression_percent: float | None = None
    memory_mb: float | None = None
    timeout_seconds: float | None = None
    hub: Literal["profile", "verify"] | None = None
    hub_device: str | None = None


_OWN = {field.name: field.type for field in dataclasses.fields(Job)[3:]}
_CONVERT = {
    **{name: kind for name, kind in TYPES.items() if name != "progress"},
    **{axis: TYPES[axis] | list[TYPES[axis]] for axis in _AXES},  # type: ignore[valid-type]
    **dict.fromkeys([*READ, "sdk"], Path),
    **dict.fromkeys(WRITTEN, str),
    "constants": dict[str, np.ndarray],
    "verbose": bool | int,
}
KEYS: dict[str, Any] = {"name": str, "model": Path, **_CONVERT, **_OWN}


def read_manifest(path: Path, folder: Path) -> list[Job]:
    """Paths that are read are relative to the manifest. Each job writes in a folder of its own under `folder`."""
    with _at(str(path)):
        try:
            document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except (ValueError, RecursionError) as error:
            raise UsageError(f"it is not TOML in UTF-8: {error}") from None
        read_table(document, {"format": int, "defaults": dict[str, Any], "job": list[dict[str, Any]]}, path.parent)
        if document.get("format", FORMAT) != FORMAT:
            raise UsageError(f"it has format {document['format']}, but this qnnconv reads format {FORMAT}")
        with _at("[defaults]"):
            defaults = read_table(document.get("defaults", {}), KEYS, path.parent)
        jobs: list[Job] = []
        for number, table in enumerate(document.get("job", []), 1):
            with _at(f"job {number}"):
                jobs += _expand(defaults | read_table(table, KEYS, path.parent), folder)
        if not jobs:
            raise UsageError("it has no [[job]] table")
        name, count = Counter(job.name.casefold() for job in jobs).most_common(1)[0]
        if count > 1:
            raise UsageError(f"{count} jobs are called {name!r}. Give each a `name` of its own")
    return jobs


@contextlib.contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None


def _expand(table: Mapping[str, Any], folder: Path) -> Iterator[Job]:
    if "model" not in table:
        raise UsageError("it has no `model`")
    name = table.get("name", table["model"].stem)
    values: dict[str, Any] = {"output": f"{name}.bin"}
    values |= {key: value for key, value in table.items() if key in _CONVERT}
    files = {key: values[key] for key in WRITTEN if key in values}
    for key, text in {"name": name, **files}.items():
        if not _PLAIN_NAME.fullmatch(text):
            raise UsageError(f"{key} must be a plain file name, not {text!r}")
    choices = [_choices(axis, values.get(axis, getattr(Options, axis))) for axis in _AXES]
    for chosen in itertools.product(*choices):
        full_name = "-".join([name, *chosen])
        places = {key: folder / full_name / file for key, file in files.items()}
        options = Options(**values | dict(zip(_AXES, chosen)) | places)
        if options.precision == "fp16" and options.encodings is None:  # these are for the table's other precisions
            options = dataclasses.replace(options, calibration=None, save_encodings=None)
        job = Job(full_name, table["model"], options, **{key: table[key] for key in _OWN if key in table})
        _check(job)
        yield job


def _choices(axis: str, given: Any) -> list[Any]:
    if given == []:
        raise UsageError(f"{axis} is an empty list")
    choices = given if isinstance(given, list) else [given]
    return list(dict.fromkeys(find_soc(each).name if axis == "soc" else each for each in choices))


def _check(job: Job) -> None:
    if job.max_time_ms is not None and not find_soc(job.options.soc).has_estimator:
        raise UsageError(f"max_time_ms needs an estimate, and {job.options.soc} has no estimator. See `qnnconv socs`")
    if job.hub and Path(job.options.output or "").suffix.lower() in (".onnx", ".dlc"):
        raise UsageError("hub takes a context binary. End `output` in .bin")
    for key in _OWN:
        if isinstance(value := getattr(job, key), int | float) and value < 0:
            raise UsageError(f"{key} must not be negative")
