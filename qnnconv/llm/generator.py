"""Text from a bundle."""

import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, Self

from qnnconv.errors import QnnconvError, UsageError
from qnnconv.files import PathLike
from qnnconv.graph import Array
from qnnconv.llm.engines import CpuEngine, HtpEngine
from qnnconv.llm.export import Export
from qnnconv.llm.manifest import TOKENIZER, read_manifest
from qnnconv.llm.sampling import Sampler
from qnnconv.llm.text import Messages, Tokenizer, render_chat
from qnnconv.sdk.children import watch_forks


class Generator:
    """An open bundle. Use it in a `with` block. Several streams may be read in turn, or from several threads."""

    def __init__(
        self,
        bundle: PathLike,
        *,
        decode: Literal["htp", "cpu"] = "htp",
        cpu_model: PathLike | None = None,
        sdk: PathLike | None = None,
        verbose: int = False,
    ) -> None:
        if decode not in ("htp", "cpu") or (cpu_model is not None and decode != "cpu"):
            raise UsageError("--decode is htp or cpu, and --cpu-model goes only with cpu")
        folder = Path(bundle)
        self.manifest = read_manifest(folder)
        if missing := [name for name in self.manifest.files if not (folder / name).is_file()]:
            raise QnnconvError(f"{folder} is incomplete: it has no {missing[0]}")
        self._tokenizer = Tokenizer(folder / TOKENIZER)
        self._cpu = CpuEngine(self._source(folder, cpu_model)) if decode == "cpu" else None
        self._htp = HtpEngine(folder, self.manifest, sdk, verbose)
        self._lock = threading.Lock()
        self._cached: list[int] = []  # the tokens whose keys and values the cache holds
        watch_forks(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def close(self) -> None:
        self._htp.close()
        self._cpu = None

    def after_fork(self) -> None:
        """The copy's sessions start anew, with an empty cache."""
        self._lock = threading.Lock()
        self._cached = []

    @property
    def is_full(self) -> bool:
        """Whether the last step reached the end of the context."""
        return len(self._cached) == self.manifest.context

    def warmup(self) -> None:
        """Load every graph and run it once, so that the first prompt waits for none of that."""
        with self._lock:
            self._cached = []
            self._htp.warmup(decode=self._cpu is None)
            if self._cpu:
                self._cpu.take_over(self._htp, 1)
                self._cpu.decode(0, 1)

    def encode(self, prompt: str | Messages, chat: bool = False) -> list[int]:
        """The prompt as given. With `chat`, or for a list of messages, the model's template is applied first."""
        if isinstance(prompt, str) and not chat:
            return self._tokenizer.encode(prompt)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        text = render_chat(self.manifest.chat_template, self.manifest.special_tokens, messages)
        return self._tokenizer.encode(text, add_special_tokens=False)

    def logits(self, tokens: Sequence[int]) -> Array:
        """For the token after these. If they are the last call's and one more, that is one step of decoding."""
        tokens = self._checked(tokens)
        with self._lock:
            cached, self._cached = self._cached, []
            if cached and tokens[:-1] == cached:
                logits = (self._cpu or self._htp).decode(tokens[-1], len(cached))
            else:
                logits = self._htp.prefill(tokens)
                if self._cpu:
                    self._cpu.take_over(self._htp, len(tokens))
            self._cached = tokens
        return logits

    def tokens(self, prompt: Sequence[int], max_tokens: int = 128, sampler: Sampler | None = None) -> Iterator[int]:
        """What follows the prompt, until a stop token, `max_tokens` or the end of the context."""
        if max_tokens < 0:
            raise UsageError("--max-tokens cannot be negative")
        so_far, choose = self._checked(prompt), sampler or Sampler(0, None, None, None)

        def following() -> Iterator[int]:
            for _ in range(min(max_tokens, self.manifest.context + 1 - len(so_far))):
                if (token := choose(self.logits(so_far))) in self.manifest.stop_tokens:
                    return
                so_far.append(token)
                yield token

        return following()

    def stream(
        self,
        prompt: str | Messages,
        max_tokens: int = 128,
        *,
        chat: bool = False,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Iterator[str]:
        """The text that follows the prompt, piece by piece. Greedy, unless told how to sample."""
        sampler, given = Sampler(temperature, top_k, top_p, seed), self.encode(prompt, chat)
        return self._tokenizer.stream(given, self.tokens(given, max_tokens, sampler))

    def _checked(self, tokens: Sequence[int]) -> list[int]:
        if not len(tokens):
            raise QnnconvError("the prompt is empty")
        if len(tokens) > self.manifest.context:
            raise QnnconvError(
                f"the prompt has {len(tokens)} tokens, but the bundle's context is {self.manifest.context}. "
                "Shorten the prompt, or convert again with a longer --context"
            )
        if not 0 <= min(tokens) <= max(tokens) < self._htp.vocabulary:
            raise QnnconvError(f"the prompt has a token outside the model's vocabulary of {self._htp.vocabulary}")
        return list(map(int, tokens))

    def _source(self, folder: Path, given: PathLike | None) -> Export:
        path = folder / self.manifest.source if given is None else Path(given)
        if not path.exists():
            raise QnnconvError(f"--decode cpu needs the ONNX model, which is not at {path}. Name it with --cpu-model")
        source = Export(path)
        if given is None and source.path.stat().st_size != self.manifest.source_bytes:
            raise QnnconvError(f"{path} has changed since the bundle was made. Convert again, or give --cpu-model")
        return source
