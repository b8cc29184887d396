"""Between text and tokens: the tokenizer, and the model's chat template."""

import functools
import importlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from qnnconv.errors import QnnconvError
from qnnconv.llm.export import read_json, read_text

Messages = Sequence[Mapping[str, str]]  # each has a role and a content


def _require(package: str) -> Any:
    """Imported on first use, so that the rest of qnnconv works without the `llm` extra."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise QnnconvError(f"language models need {error.name}. Run: pip install jinja2 tokenizers") from None


class Tokenizer:
    """With no padding or truncation. From tokenizers 1.0 on, a tokenizer is compiled before it is used."""

    def __init__(self, path: Path) -> None:
        self._library = _require("tokenizers")
        self._is_compiled = hasattr(self._library, "CompiledTokenizer")
        self.definition = read_text(path)
        try:
            settings = json.loads(self.definition) | {"padding": None, "truncation": None}
            core = self._library.Tokenizer.from_str(json.dumps(settings))
            self._core = core.compile() if self._is_compiled else core
        except Exception as error:  # the library raises nothing narrower
            raise QnnconvError(f"{path} is not a tokenizer.json: {error}") from None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            return list(self._core.encode(text, add_special_tokens=add_special_tokens).ids)
        except (TypeError, UnicodeError):
            raise QnnconvError("the prompt is not valid Unicode text") from None

    def stream(self, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text that each token adds. A character that spans several tokens comes with the last."""
        if self._is_compiled:
            step = self._core.decode_stream(list(prompt), skip_special_tokens=True).step
        else:
            decoder = self._library.decoders.DecodeStream(list(prompt), skip_special_tokens=True)
            step = functools.partial(decoder.step, self._core)
        pending: list[int] = []
        for token in tokens:
            pending.append(token)
            if piece := step(token):
                pending.clear()
                yield piece
        if rest := self._core.decode(pending):  # the text ended within a character
            yield rest


def chat_settings(folder: Path) -> tuple[str | None, dict[str, str]]:
    """The template, and the special tokens that it may name, from the files beside tokenizer.json."""
    config, own = folder / "tokenizer_config.json", folder / "chat_template.jinja"
    settings = read_json(config if config.is_file() else None)
    template = read_text(own) if own.is_file() else settings.get("chat_template")
    if isinstance(template, list):
        template = next((each.get("template") for each in template if each.get("name") == "default"), None)
    named = {k: v.get("content") if isinstance(v, dict) else v for k, v in settings.items() if k.endswith("_token")}
    return template, {name: token for name, token in named.items() if isinstance(token, str)}


def render_chat(template: str | None, special_tokens: Mapping[str, str], messages: Messages) -> str:
    """With the settings and helpers that Transformers gives templates, and in a sandbox, as the template is foreign."""
    if template is None:
        raise QnnconvError("the model has no chat template. Leave out --chat")
    jinja2 = _require("jinja2")

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, **settings: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **settings)

    sandbox = _require("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = tojson
    sandbox.globals.update(raise_exception=raise_exception, strftime_now=datetime.now().strftime)
    # Transformers' own tag marks the assistant's text for training, and leaves the text as it is.
    template = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", template)
    given = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
    try:
        return sandbox.from_string(template).render(**given, **special_tokens)
    except (jinja2.TemplateError, TypeError, ArithmeticError) as error:
        raise QnnconvError(f"the model's chat template failed: {error}") from None
