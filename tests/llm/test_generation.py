"""Bundles of tiny random decoders against ONNX Runtime's CPU."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import numpy_helper
from support import cpu_values
from support.forks import forked_map

import qnnconv
from qnnconv.cli import commands
from qnnconv.llm.export import Export
from qnnconv.passes.quantize.weights import BLOCK, block_scales
from qnnconv.samples.snr import snr_db

PROMPT = "The quick brown fox jumps over it, twice"  # 40 tokens: two chunks and a half
CALIBRATION = Path(__file__).parents[2] / "benchmarks/calibration.txt"


def cpu_logits(folder, tokens):
    """At every position, from the untouched model with an empty cache."""
    export = Export(folder)
    empty = {name: np.zeros(export.cache_shape(name, 0), np.float32) for name in export.cache_names}
    return cpu_values(onnx.load(export.path), export.feeds(tokens, 0) | empty)["logits"][0]


@pytest.mark.parametrize("decode", ["htp", "cpu"])
@pytest.mark.parametrize("name", ["llama-optimum", "llama-genai", "qwen2-optimum", "qwen2-genai", "gpt2-optimum"])
def test_greedy_tokens_are_the_cpus(exports, bundle, name, decode):
    with qnnconv.Generator(bundle(name), decode=decode) as generator:
        prompt = generator.encode(PROMPT)
        tokens = list(generator.tokens(prompt, 16))
    assert tokens == cpu_logits(exports / name, prompt + tokens)[len(prompt) - 1 : -1].argmax(1).tolist()
    assert len(tokens) == 16


@pytest.mark.parametrize(
    ("name", "options", "least_db"),
    [
        ("llama-optimum", {"part_mb": 0.13}, 40),
        ("llama-genai-int4", {}, 22),  # ONNX Runtime rounds this model's activations to 8 bits
        ("gpt2-optimum", {"precision": "w8f16"}, 30),
        ("qwen2-genai", {"precision": "w8a16", "part_mb": 0.1}, 25),
        ("llama-optimum", {"precision": "w4a16"}, 13),  # 13.8 measured; the next test leaves the weights' rounding out
    ],
)
def test_logits_up_to_the_end_of_the_context(exports, bundle, name, options, least_db):
    folder = bundle(name, calibration=CALIBRATION, calibration_tokens=128, **options)
    for decode in ("htp", "cpu"):
        with qnnconv.Generator(folder, decode=decode) as generator:
            tokens = generator.encode(PROMPT * 2)[:64]
            got = np.stack([generator.logits(tokens[:length]) for length in (1, 62, 63, 64)])
            assert (len(generator.manifest.parts) > 1) == ("part_mb" in options)
        assert snr_db(cpu_logits(exports / name, tokens)[[0, 61, 62, 63]], got) > least_db


def test_four_bit_weights_lose_nothing_but_their_own_rounding(exports, bundle, tmp_path):
    rounded = shutil.copytree(exports / "llama-optimum", tmp_path / "rounded")
    model = onnx.load(rounded / "model.onnx")
    factors = {node.input[1] for node in model.graph.node if node.op_type == "MatMul"}
    for stored in model.graph.initializer:
        if stored.name in factors:
            w = numpy_helper.to_array(stored)
            scales = np.repeat(block_scales(w, 0), BLOCK, 0)
            stored.CopyFrom(numpy_helper.from_array(np.float32(np.rint(w / scales).clip(-8, 7) * scales), stored.name))
    onnx.save(model, rounded / "model.onnx")
    folder = bundle("llama-optimum", calibration=CALIBRATION, calibration_tokens=128, precision="w4a16")
    with qnnconv.Generator(folder, decode="htp") as generator:
        tokens = generator.encode(PROMPT * 2)[:64]
        got = np.stack([generator.logits(tokens[:length]) for length in (1, 62, 63, 64)])
    assert snr_db(cpu_logits(rounded, tokens)[[0, 61, 62, 63]], got) > 50  # 55.4 measured


def test_only_new_keys_and_one_position_come_out(bundle):
    info = qnnconv.inspect(bundle("llama-optimum") / "part1.bin")
    for graph, tokens in (("prefill", 16), ("decode", 1)):
        shapes = {port.name: port.shape for port in (*info.graph(graph).inputs, *info.graph(graph).outputs)}
        assert (shapes["past_key_2"], shapes["past_value_2"]) == ((1, 2, 16, 64), (1, 2, 64, 16))
        assert (shapes["key_2"], shapes["value_2"]) == ((1, 2, 16, tokens), (1, 2, tokens, 16))
        assert shapes["logits"] == (1, 259)


def test_streams_can_be_read_in_turn_after_a_warmup(bundle):
    with qnnconv.Generator(bundle("qwen2-genai")) as generator:
        prompts = [generator.encode(text) for text in ("One", "Another")]
        alone = [list(generator.tokens(prompt, 3)) for prompt in prompts]
        generator.warmup()
        assert list(zip(*(generator.tokens(prompt, 3) for prompt in prompts))) == list(zip(*alone))


def test_the_chat_template_is_applied_only_when_asked(bundle):
    with qnnconv.Generator(bundle("llama-genai")) as generator:
        plain = generator.encode("Hi")
        assert len(plain) == 2
        assert generator.encode("Hi", chat=True) == [1, *plain, 0, 2]
        assert generator.encode([{"role": "assistant", "content": "Hi"}]) == [2, *plain, 0, 2]


def test_generation_ends_at_a_stop_token_or_with_the_context(bundle):
    with qnnconv.Generator(bundle("gpt2-optimum")) as generator:
        assert len(list(generator.tokens([5] * 63, 10))) == 2
        assert generator.is_full
        generator.manifest.stop_tokens.append(next(generator.tokens([5], 1)))
        assert list(generator.tokens([5], 10)) == []
        with pytest.raises(qnnconv.QnnconvError, match=r"65 tokens.*context is 64"):
            generator.stream("x" * 65)
        with pytest.raises(qnnconv.QnnconvError, match="empty"):
            generator.stream("")


def test_the_commands_stream_what_the_class_does(exports, tmp_path):
    model, folder = shutil.copytree(exports / "gpt2-optimum", tmp_path / "model"), str(tmp_path / "out")
    made = CliRunner().invoke(commands, ["llm", str(model / "model.onnx"), "-o", folder, "--context", "24"])
    assert made.exit_code == 0, made.output
    request = ["generate", folder, "--prompt", "Hi", "--max-tokens", "12", "--temperature", "2", "--seed", "1"]
    with qnnconv.Generator(folder) as generator:
        expected = "".join(generator.stream("Hi", 12, temperature=2, seed=1))
    assert expected
    assert CliRunner().invoke(commands, request).stdout_bytes.decode() == expected + "\n"
    moved = model.rename(tmp_path / "moved")
    assert "--cpu-model" in CliRunner().invoke(commands, [*request, "--decode", "cpu"]).output
    assert CliRunner().invoke(commands, [*request, "--decode", "cpu", "--cpu-model", str(moved)]).exit_code == 0


def test_the_manuals_examples_run(exports, tmp_path):
    """On a tiny model in the place of the one that they export, and with the context that it has."""
    shutil.copytree(exports / "llama-optimum", tmp_path / "smollm2")
    page = (Path(__file__).parents[2] / "docs/guides/llm.md").read_text("utf-8")
    page = re.sub(r"optimum-cli .*", "", page).replace("1024", "32")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, runner in (("sh", ["bash", "-ec"]), ("python", [sys.executable, "-c"])):
        (code,) = re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)
        assert subprocess.check_output([*runner, code], cwd=tmp_path, env=environment)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no fork")
@pytest.mark.parametrize("decode", ["htp", "cpu"])
def test_forked_processes_continue_their_own_prompts(bundle, decode):
    with qnnconv.Generator(bundle("llama-optimum"), decode=decode) as generator:
        prompt = generator.encode(PROMPT)[:12]

        def after(token):
            return generator.logits([*prompt, token])

        expected = [after(token) for token in range(4)]
        generator.logits(prompt)  # so that each fork inherits a cache that it seems able to continue
        got = [*forked_map(after, range(4), 2), after(0)]
    assert min(map(snr_db, [*expected, expected[0]], got)) > 35


def test_a_bundle_stays_whole_if_its_replacement_fails_midway(exports, bundle, tmp_path, monkeypatch):
    folder = shutil.copytree(bundle("llama-optimum"), tmp_path / "bundle")
    before, move = {file: file.read_bytes() for file in folder.iterdir()}, shutil.move
    monkeypatch.setattr(shutil, "move", lambda a, b: move(a if b.name != "manifest.json" else tmp_path / "lost", b))
    with pytest.raises(OSError, match="lost"):
        qnnconv.convert_llm(exports / "llama-optimum", folder, context=32, chunk=8, verify=False, emulator=False)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before
