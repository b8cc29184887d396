"""A decoder as Optimum and ONNX Runtime GenAI write it: the model, its settings, and its documented names."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from qnnconv.errors import QnnconvError, UsageError
from qnnconv.files import PathLike
from qnnconv.frontend.reader import read_model
from qnnconv.frontend.signature import fed_inputs
from qnnconv.frontend.weights import element_type
from qnnconv.graph import Array

KINDS = ("key", "value")
TOKENS, MASK, POSITIONS, BRANCH, LOGITS = "input_ids", "attention_mask", "position_ids", "use_cache_branch", "logits"

_MODEL_FILES = ("model.onnx", "decoder_model_merged.onnx", "onnx/model.onnx", "onnx/decoder_model_merged.onnx")
_EXPORT = "Export it with Optimum's task text-generation-with-past, or with ONNX Runtime GenAI's model builder"


def past_name(layer: int, kind: str) -> str:
    return f"past_key_values.{layer}.{kind}"


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise QnnconvError(f"{path} is not UTF-8 text. Save it with that encoding") from None


def read_json(path: Path | None) -> dict[str, Any]:
    """The object in a JSON file, or an empty one for no file."""
    try:
        content = json.loads(read_text(path)) if path else {}
    except (ValueError, RecursionError) as error:
        raise QnnconvError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise QnnconvError(f"{path} does not hold a JSON object")
    return content


def _whole(value: Any, setting: str) -> int:
    try:
        return int(value)
    except (TypeError, ValueError, OverflowError):
        raise QnnconvError(f"{setting} in the model's settings is {value!r}, not a whole number") from None


class Export:
    """Found from the .onnx file or from its folder."""

    def __init__(self, source: PathLike) -> None:
        given = Path(source)
        folder = given if given.is_dir() else given.parent
        self._folders = [folder, folder.parent] if folder.name == "onnx" else [folder]
        self._genai = read_json(self.find("genai_config.json")).get("model", {})
        self._config = read_json(self.find("config.json"))
        self.path = self._model_file(given) if given.is_dir() else given
        self.model = read_model(self.path)
        self.inputs = fed_inputs(self.model.proto.graph)
        self.layers = 0
        while past_name(self.layers, "key") in self.inputs:
            self.layers += 1
        self._check_names()

    def find(self, name: str) -> Path | None:
        return next((folder / name for folder in self._folders if (folder / name).is_file()), None)

    @property
    def longest_context(self) -> int | None:
        config = self._config
        found = self._genai.get("context_length") or config.get("max_position_embeddings") or config.get("n_positions")
        return _whole(found, "the number of positions") if found else None

    @property
    def stop_tokens(self) -> list[int]:
        for settings in (read_json(self.find("generation_config.json")), self._genai, self._config):
            if (found := settings.get("eos_token_id")) is not None:
                return [_whole(each, "eos_token_id") for each in (found if isinstance(found, list) else [found])]
        return []

    @property
    def cache_names(self) -> dict[str, str]:
        """Each input of the cache, with the output that extends it."""
        return {past_name(at, kind): f"present.{at}.{kind}" for at in range(self.layers) for kind in KINDS}

    def feeds(self, tokens: list[int], past: int) -> dict[str, Array]:
        """All the inputs but the cache, for tokens that follow `past` others."""
        end = past + len(tokens)
        values = {TOKENS: [tokens], MASK: [[1] * end], POSITIONS: [range(past, end)], BRANCH: [True]}
        return {name: self.typed(name, np.array(value)) for name, value in values.items() if name in self.inputs}

    def typed(self, name: str, value: Array) -> Array:
        return value.astype(element_type(self.inputs[name].type.tensor_type.elem_type))

    def cache_shape(self, name: str, past: int) -> tuple[int, ...]:
        """[1, heads, past, head size]. GenAI leaves the head size open in the model, and gives it in its settings."""
        sizes = [dim.dim_value for dim in self.inputs[name].type.tensor_type.shape.dim]
        if len(sizes) == 4:
            decoder = self._genai.get("decoder", {})
            heads, width = sizes[1] or decoder.get("num_key_value_heads"), sizes[3] or decoder.get("head_size")
            if isinstance(heads, int) and isinstance(width, int):
                return (1, heads, past, width)
        raise QnnconvError(
            f"{name!r} is not [batch, heads, past, head size] with known heads and head size. "
            "If ONNX Runtime GenAI wrote the model, keep its genai_config.json beside it"
        )

    def _model_file(self, folder: Path) -> Path:
        named = [folder / name for name in (self._genai.get("decoder", {}).get("filename", ""), *_MODEL_FILES)]
        found = [path for path in named if path.is_file()][:1] or sorted(folder.glob("*.onnx"))
        if len(found) != 1:
            cure = f"Name one of {[path.name for path in found]}" if found else _EXPORT
            raise UsageError(f"{folder} has no model.onnx. {cure}")
        return found[0]

    def _check_names(self) -> None:
        outputs = {info.name for info in self.model.proto.graph.output}
        needed = [TOKENS, past_name(0, "key"), *self.cache_names, LOGITS, *self.cache_names.values()]
        if missing := [name for name in needed if name not in self.inputs and name not in outputs]:
            raise QnnconvError(f"{self.path} is not a decoder with a KV cache: it has no {missing[0]!r}. {_EXPORT}")
        if unknown := sorted(self.inputs.keys() - {*needed, MASK, POSITIONS, BRANCH}):
            raise QnnconvError(f"{self.path} is not a decoder of text alone: it also takes {unknown[:8]}")
