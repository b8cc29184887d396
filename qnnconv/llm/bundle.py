"""From an exported decoder to a bundle, one part at a time."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from qnnconv import pipeline
from qnnconv.chips import find_soc
from qnnconv.errors import QnnconvError, UsageError
from qnnconv.files import PathLike, scratch_folder
from qnnconv.graph import Array, Graph
from qnnconv.llm import ports
from qnnconv.llm.decoder import Decoder
from qnnconv.llm.export import Export, read_text
from qnnconv.llm.manifest import MANIFEST, TOKENIZER, Manifest, Part, read_manifest
from qnnconv.llm.options import BYTES_PER_WEIGHT, BundleOptions
from qnnconv.llm.parts import build_part, plan_parts
from qnnconv.llm.rehearsal import STOCK_TEXT, Rehearsal
from qnnconv.llm.text import Tokenizer, chat_settings
from qnnconv.lower import lower
from qnnconv.options import Options, with_keywords
from qnnconv.passes.speed.choices import Choices
from qnnconv.sdk.twins import find_twin
from qnnconv.several import compile_together


def _convert_llm(source: PathLike, options: BundleOptions) -> Manifest:
    """Convert a decoder with a KV cache, given as an .onnx file or its folder, to a bundle that `Generator` runs."""
    soc, export = find_soc(options.soc), Export(source)
    context, chunk = options.lengths(export.longest_context)
    tokenizer_file = _tokenizer_file(export, options)
    tokenizer = Tokenizer(tokenizer_file)
    template, special_tokens = chat_settings(tokenizer_file.parent)
    tokens = _sample_tokens(tokenizer, options, chunk)
    with _replacing_bundle(Path(options.output)) as folder:
        options.progress("Translating")
        prefill, decode = Decoder(export, chunk, context), Decoder(export, 1, context)
        if max(tokens) >= decode.logits.size:
            raise QnnconvError(f"{tokenizer_file} is not this model's: it gives tokens beyond the model's vocabulary")
        tables = {name: _stored(folder / f"{name}.npy", table) for name, table in _tables(prefill, decode)}
        rehearsal = Rehearsal(tokens, tables, chunk, context)
        plan = plan_parts(decode, BYTES_PER_WEIGHT[options.precision], options.part_mb * 1e6)
        parts, notes = [], list(decode.graph.notes)
        for number, layers in enumerate(plan, 1):
            options.progress(f"Converting part {number} of {len(plan)}")
            graphs = build_part(prefill, decode, layers), build_part(decode, decode, layers)
            _prepare(*graphs, rehearsal, options)
            binary = folder / f"part{number}.bin"
            sdk_version, estimates = compile_together(
                graphs, binary, soc, options.emulator, options.sdk, options.verbose
            )
            kept = [layer for layer in layers if layer < export.layers]
            parts.append(Part(binary.name, kept, binary.stat().st_size, estimates))
            notes += [f"{binary.name}, {graph.name}: {note}" for graph in graphs for note in graph.notes]
        manifest = Manifest(
            soc=soc.name,
            sdk_version=sdk_version,
            precision=options.precision,
            context=context,
            chunk=chunk,
            parts=parts,
            tables={name: f"{name}.npy" for name in tables},
            stop_tokens=export.stop_tokens,
            chat_template=template,
            special_tokens=special_tokens,
            source=_seen_from(Path(options.output), export.path),
            source_bytes=export.path.stat().st_size,
            notes=notes,
        )
        del tables, rehearsal  # Windows moves no file that is mapped
        (folder / TOKENIZER).write_text(tokenizer.definition, encoding="utf-8")
        manifest.write(folder / MANIFEST)
    return manifest


convert_llm = with_keywords(_convert_llm, BundleOptions)


def _prepare(prefill: Graph, decode: Graph, rehearsal: Rehearsal, chosen: BundleOptions) -> None:
    """The stages that every model goes through, with real text for the checks and for calibration."""
    options = Options(soc=chosen.soc, precision=chosen.precision)
    graphs = prefill, decode
    for graph in graphs:
        pipeline.simplify_for(graph, options)
    samples = list(zip(*rehearsal.run(prefill, decode)))
    for graph, feeds in zip(graphs, samples):
        pipeline.mend(graph, dataclasses.replace(options, inputs=feeds[0]))
        pipeline.speed_up(graph, options, Choices())
    if options.quantizes:
        from qnnconv.llm.quantizing import quantize_part

        quantize_part(prefill, decode, samples, options.precision)
    for graph in graphs:
        lower(graph, find_soc(options.soc))


def _tokenizer_file(export: Export, options: BundleOptions) -> Path:
    found = export.find(TOKENIZER) if options.tokenizer is None else Path(options.tokenizer)
    if found is None:
        raise UsageError(f"there is no {TOKENIZER} beside {export.path}. Name one with --tokenizer")
    return found / TOKENIZER if found.is_dir() else found


def _sample_tokens(tokenizer: Tokenizer, options: BundleOptions, chunk: int) -> list[int]:
    if options.calibration is None:
        return tokenizer.encode(STOCK_TEXT)[:chunk]
    text = read_text(Path(options.calibration))[: 32 * options.calibration_tokens]  # no tokens are that long on average
    if not text.strip():
        raise QnnconvError(f"{options.calibration} holds no text to calibrate on")
    return tokenizer.encode(text)[: options.calibration_tokens]


def _tables(prefill: Decoder, decode: Decoder) -> Iterator[tuple[str, Array]]:
    """What the host looks up by token or by position, by the input that it feeds."""
    if decode.embedding is not None:
        yield ports.EMBEDDING, decode.embedding.inputs[0].value
    by_chunk, by_token = prefill.position_tables(), decode.position_tables()
    if len(by_chunk) != len(by_token) or not all(
        a.shape == b.shape and np.allclose(a, b, atol=1e-3) for a, b in zip(by_chunk, by_token)
    ):
        raise QnnconvError(
            "the model's rotary factors change as the text grows. Give a --context that ends before then"
        )
    yield from ((ports.position_name(index), table) for index, table in enumerate(by_token))


def _stored(path: Path, table: Array) -> Array:
    np.save(path, table.astype(np.float16, order="C"))
    return np.load(path, mmap_mode="r")


def _seen_from(folder: Path, file: Path) -> str:
    file = file.parent.resolve() / file.name
    same_drive = file.drive == folder.resolve().drive
    return Path(os.path.relpath(file, folder.resolve()) if same_drive else file).as_posix()


@contextlib.contextmanager
def _replacing_bundle(target: Path) -> Iterator[Path]:
    """A folder to write to. If the block ends without an error, its files take the place of an earlier bundle's."""
    earlier: list[str] = []
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        try:
            earlier = read_manifest(target).files
        except QnnconvError as error:
            raise UsageError(f"{error}. Give -o a new or empty folder") from None
    target = target.resolve()
    with scratch_folder(next(each for each in (target, *target.parents) if each.exists())) as draft:
        yield draft
        target.mkdir(parents=True, exist_ok=True)
        twins = [twin.name for name in earlier if name.endswith(".bin") and (twin := find_twin(target / name))]
        for name in (MANIFEST, *earlier, *twins):
            (target / name).unlink(missing_ok=True)
        for file in sorted(draft.iterdir(), key=lambda each: each.name == MANIFEST):  # last, as it says all is there
            file.replace(target / file.name)
