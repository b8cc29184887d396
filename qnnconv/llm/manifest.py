"""manifest.json: what a bundle holds, and how to drive it."""

from dataclasses import dataclass, field
from pathlib import Path

from qnnconv.errors import QnnconvError
from qnnconv.files.records import as_json, read_record
from qnnconv.sdk.compiler import Estimate

MANIFEST, TOKENIZER = "manifest.json", "tokenizer.json"
HEADER = {"format": "qnnconv-llm", "version": 1}


@dataclass
class Part:
    """A binary with a prefill and a decode graph. The parts run in order."""

    file: str
    layers: list[int]
    size_bytes: int
    estimates: dict[str, Estimate | None]  # by graph
    nearest_estimates: dict[str, Estimate | None] = field(default_factory=dict)  # on the chip that they name


@dataclass
class Manifest:
    soc: str
    sdk_version: str
    precision: str
    context: int
    chunk: int
    parts: list[Part]
    tables: dict[str, str]  # each input that the host looks up, with its .npy file
    stop_tokens: list[int]
    chat_template: str | None
    special_tokens: dict[str, str]  # for the template
    source: str  # the ONNX model, from the bundle's folder; only decoding on the CPU reads it
    source_bytes: int
    notes: list[str]

    def __post_init__(self) -> None:
        if not (self.parts and self.context > 1 and self.chunk > 1):
            raise ValueError("it needs parts, a context and a chunk")
        if strays := [name for name in self.files if Path(name).name != name]:
            raise ValueError(f"{strays[0]!r} is outside the bundle")

    @property
    def files(self) -> list[str]:
        return [TOKENIZER, *self.tables.values(), *(part.file for part in self.parts)]

    def estimated_seconds(self, graph: str) -> float | None:
        """For one run of that graph in every part. None where the SDK has no estimator for the chip."""
        estimates = [part.estimates[graph] for part in self.parts]
        return sum(each.microseconds for each in estimates if each) / 1e6 if all(estimates) else None

    def write(self, path: Path) -> None:
        path.write_text(as_json(self, HEADER))


def read_manifest(folder: Path) -> Manifest:
    if not (path := folder / MANIFEST).is_file():
        raise QnnconvError(f"{folder} is not a bundle: it has no {MANIFEST} that `qnnconv llm` wrote")
    complaint = QnnconvError(f"the bundle must be converted again, as {path} is damaged or has another format")
    return read_record(path, Manifest, HEADER, complaint)
