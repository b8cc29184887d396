"""From an exported decoder to a bundle, one part at a time."""

import functools
import os
from collections.abc import Hashable, Iterator
from pathlib import Path

import numpy as np

from qnnconv.checking.excerpts import emulator_seconds, ops_of
from qnnconv.checking.subject import Subject
from qnnconv.errors import QnnconvError, UsageError
from qnnconv.files import PathLike
from qnnconv.files.staging import StagedFiles
from qnnconv.graph import Array
from qnnconv.llm import ports
from qnnconv.llm.calibration import STOCK_TEXT, CalibrationRunner
from qnnconv.llm.decoder import Decoder
from qnnconv.llm.export import Export, read_text
from qnnconv.llm.manifest import MANIFEST, TOKENIZER, Manifest, Part, read_manifest
from qnnconv.llm.options import BundleOptions
from qnnconv.llm.parts import build_part, plan_parts
from qnnconv.llm.reference import require_same_logits
from qnnconv.llm.text import Tokenizer, chat_settings
from qnnconv.options import DEFAULT_MIN_SNR, PRECISIONS, with_keywords
from qnnconv.outputs.sources import model_files
from qnnconv.passes.plan import DecoderPorts, Plan
from qnnconv.sdk.chips import find_soc
from qnnconv.sdk.emulator import find_emulator_binary
from qnnconv.sdk.toolchain import Toolchain
from qnnconv.search.repair import MAX_WHOLE_SECONDS, build_checked


def _convert_llm(source: PathLike, options: BundleOptions) -> Manifest:
    """Convert a decoder with a KV cache, given as an .onnx file or its folder, to a bundle that `Generator` runs."""
    soc, export = find_soc(options.soc, options.sdk), Export(source)
    context, chunk = options.lengths(export.longest_context)
    tokenizer_file = _tokenizer_file(export, options)
    tokenizer = Tokenizer(tokenizer_file)
    template, special_tokens = chat_settings(tokenizer_file.parent)
    tokens = _sample_tokens(tokenizer, options, chunk)
    target = Path(options.output)
    earlier = _earlier_files(target)
    plan = Plan(
        soc,
        min_snr=DEFAULT_MIN_SNR if options.min_snr is None else options.min_snr,
        precision=options.precision,
        keeps_weights=True,  # prefill and decode share only weights that are equal
        decoder=DecoderPorts(ports.PAST, ports.MASK, ports.LOGITS),
        emulator_binary=options.emulator,
    )
    sources = [*model_files(export.model), *filter(None, [options.calibration])]
    with StagedFiles(lambda: sources) as staged, Toolchain(options.sdk, options.verbose, options.progress) as toolchain:
        folder = staged.folder_near(target)
        options.progress("Translating")
        prefill, decode = Decoder(export, chunk, context), Decoder(export, 1, context)
        if max(tokens) >= decode.logits.size:
            raise QnnconvError(f"{tokenizer_file} is not this model's: it gives tokens beyond the model's vocabulary")
        tables = {name: _stored(folder / f"{name}.npy", table) for name, table in _tables(prefill, decode)}
        runner = CalibrationRunner(tokens, tables, chunk, context)
        quantizes = bool(PRECISIONS[options.precision].weights)
        # One position of one part says little of what quantizing does to the text, so only pure noise is refused.
        min_snr = 0 if quantizes and options.min_snr is None else options.min_snr
        checked_blocks = set[Hashable]() if emulator_seconds(ops_of(prefill.graph)) > MAX_WHOLE_SECONDS else None
        bytes_per_weight = 1 if quantizes else 2  # 4-bit weights may take a byte each
        split = plan_parts(decode, bytes_per_weight, options.part_mb * 1e6)
        parts, notes = [], list(decode.graph.notes)
        for number, layers in enumerate(split, 1):
            options.progress(f"Converting part {number} of {len(split)}")
            makers = [functools.partial(build_part, step, decode, layers) for step in (prefill, decode)]
            graphs = [make() for make in makers]
            path = folder / f"part{number}.bin"
            subjects = [
                Subject(make, [str(y.name) for y in graph.outputs], samples, None, min_snr, quantizes)
                for make, graph, samples in zip(makers, graphs, runner.samples(*graphs))
            ]
            binary = build_checked(
                graphs, subjects, plan, toolchain, path, options.verify, checked_blocks, options.estimate
            ).binary
            kept = [layer for layer in layers if layer < export.layers]
            parts.append(Part(path.name, kept, path.stat().st_size, binary.estimates, dict(binary.nearest_estimates)))
            notes += [f"{path.name}, {graph.name}: {note}" for graph in binary.graphs for note in graph.notes]
        if options.verify is not False:
            with toolchain.step("Comparing with the source model"):
                require_same_logits(export, *runner.first_logits())
        manifest = Manifest(
            soc=soc.name,
            sdk_version=binary.sdk_version,
            precision=options.precision,
            context=context,
            chunk=chunk,
            parts=parts,
            tables={name: f"{name}.npy" for name in tables},
            stop_tokens=export.stop_tokens,
            chat_template=template,
            special_tokens=special_tokens,
            source=_relative_path(target, export.path),
            source_bytes=export.path.stat().st_size,
            notes=notes,
        )
        del tables, runner, subjects  # Windows moves no file that is mapped
        (folder / TOKENIZER).write_text(tokenizer.definition, encoding="utf-8")
        manifest.write(folder / MANIFEST)
        # The manifest moves last, because it says that the bundle is complete.
        staged.adopt(sorted(folder.iterdir(), key=lambda file: file.name == MANIFEST), target)
        staged.remove(earlier)
    return manifest


convert_llm = with_keywords(_convert_llm, BundleOptions)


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
    equal = (a.shape == b.shape and np.allclose(a, b, atol=1e-3) for a, b in zip(by_chunk, by_token))
    if len(by_chunk) != len(by_token) or not all(equal):
        raise QnnconvError(
            "the model's rotary factors change as the text grows. Give a --context that ends before then"
        )
    yield from ((ports.position_name(index), table) for index, table in enumerate(by_token))


def _stored(path: Path, table: Array) -> Array:
    np.save(path, table.astype(np.float16, order="C"))
    return np.load(path, mmap_mode="r")


def _relative_path(folder: Path, file: Path) -> str:
    file = file.parent.resolve() / file.name
    same_drive = file.drive == folder.resolve().drive
    return Path(os.path.relpath(file, folder.resolve()) if same_drive else file).as_posix()


def _earlier_files(target: Path) -> list[Path]:
    """The files of the bundle that the new one replaces. Refuses a folder that holds anything but a bundle."""
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return []
    try:
        files = [target / name for name in read_manifest(target).files]
    except QnnconvError as error:
        raise UsageError(f"{error}. Give -o a new or empty folder") from None
    return files + [second for file in files if file.suffix == ".bin" and (second := find_emulator_binary(file))]
