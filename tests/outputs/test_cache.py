import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import make_model, normal

import qnnconv
from qnnconv.frontend import builder, registry
from qnnconv.frontend.reader import read_model
from qnnconv.options import READ, TYPES, WRITTEN, Options
from qnnconv.outputs.cache.key import Uncacheable, cache_key
from qnnconv.outputs.cache.store import Entry
from qnnconv.outputs.sources import source_files
from qnnconv.sdk.locate import Sdk, find_sdk

DIGITS = Path(__file__).parents[2] / "models/digits.onnx"


def key_of(source, **options):
    model, options = read_model(source), Options(**{"output": "a.bin", **options})
    return cache_key(model, options, source_files(model, options), find_sdk(options.sdk))


def entries():
    return sorted(Path(os.environ["QNNCONV_CACHE_DIR"]).rglob("*.zip"))


def save_with_external_data(path, weight):
    path.parent.mkdir(exist_ok=True)
    model = make_model("y = MatMul(x, w)", {"x": normal(1, 32)}, w=weight)
    onnx.save(model, path, save_as_external_data=True, location="weights.data")
    return path


def test_a_hit_gives_the_same_result_bytes_and_report(tmp_path):
    first, second = (
        qnnconv.convert(DIGITS, tmp_path / f"{name}.bin", soc="SA8255", verify=True, report=tmp_path / f"{name}.json")
        for name in ("first", "second")
    )
    assert (first.cached, second.cached) == (False, True)
    assert second == dataclasses.replace(first, cached=True, output=str(tmp_path / "second.bin"))
    assert second.inputs[0].dtype.kind == "f"
    assert second.estimate.cycles > 0
    assert (tmp_path / "first.bin").read_bytes() == (tmp_path / "second.bin").read_bytes()
    assert (tmp_path / "first.json").read_text().replace("first.bin", "second.bin") == (
        tmp_path / "second.json"
    ).read_text()


def test_a_hit_restores_the_binary_beside_an_onnx_file(tmp_path):
    places = [tmp_path / name for name in ("a/m.onnx", "b/m.onnx", "c/other.onnx")]
    assert [qnnconv.convert(DIGITS, place, embed=False).cached for place in places] == [False, True, False]
    built, restored = ({file.name: file.read_bytes() for file in place.parent.iterdir()} for place in places[:2])
    assert len(built) == 2
    assert built == restored


def test_a_hit_needs_neither_onnx_nor_the_sdk(tmp_path):
    qnnconv.convert(DIGITS, tmp_path / "a.bin")
    script = """
import sys, qnnconv.sdk.process
del qnnconv.sdk.process.SdkProcess.__init__
assert qnnconv.convert(*sys.argv[1:]).cached
assert not {"onnx", "onnxruntime", "op_builders"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script, DIGITS, tmp_path / "b.bin"], check=True)


def test_no_cache_neither_reads_nor_writes(tmp_path):
    qnnconv.convert(DIGITS, tmp_path / "a.bin", cache=False)
    assert not entries()
    qnnconv.convert(DIGITS, tmp_path / "a.bin")
    assert not qnnconv.convert(DIGITS, tmp_path / "a.bin", cache=False).cached


def test_the_key_follows_content_and_not_place(tmp_path):
    here, there, other = (
        save_with_external_data(tmp_path / folder / "m.onnx", normal(32, 32, seed=seed))
        for folder, seed in [("here", 1), ("there", 1), ("other", 2)]
    )
    assert here.read_bytes() == other.read_bytes()
    assert key_of(here, verify=True, report="r.html") != key_of(here, verify=True)  # it has each layer's accuracy
    assert key_of(here) == key_of(there, output="b/c.bin", report="r.json") != key_of(other)


def test_external_data_inside_a_subgraph_is_a_source(tmp_path):
    model = make_model(
        "y = If(c) <then_branch = a () => (float[2] p) { p = Constant<value = float[2] {1, 2}>() },"
        " else_branch = b () => (float[2] q) { q = Constant<value = float[2] {3, 4}>() }>",
        {"c": True},
    )
    tensor = model.graph.node[0].attribute[0].g.node[0].attribute[0].t
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="deep.data")
    onnx.save(model, tmp_path / "m.onnx")
    (tmp_path / "deep.data").write_bytes(bytes(8))
    assert tmp_path / "deep.data" in source_files(read_model(tmp_path / "m.onnx"), Options())["model"]


@pytest.mark.parametrize("name", sorted(TYPES.keys() - {*READ, *WRITTEN, "sdk", "cache", "progress", "verbose"}))
def test_every_option_is_in_the_key(name):
    model, options = read_model(DIGITS), Options("a.bin")
    before = cache_key(model, options, {"model": [DIGITS]}, find_sdk())
    vars(options)[name] = "another value"
    assert cache_key(model, options, {"model": [DIGITS]}, find_sdk()) != before


@pytest.mark.parametrize("name", READ)
def test_every_file_that_an_option_names_is_hashed(name, tmp_path):
    keys = []
    for file, value in [("a.npz", 1), ("b.npz", 1), ("a.npz", 2)]:
        np.savez(tmp_path / file, x=value)
        keys.append(key_of(DIGITS, **{name: tmp_path / file}))
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize(
    "line", ["é b.raw", "x:=é b.raw", "w:=0.raw  x:=é b.raw", '0.raw "é b.raw"', "x:=HOME/é b.raw", "..\\data\\é b.raw"]
)
def test_the_files_in_an_input_list_are_hashed(line, tmp_path):
    (home := tmp_path / "data").mkdir()
    (home / "list.txt").write_bytes(f"\ufeff#outputs\r\n\r\n{line.replace('HOME', str(home))} \r\n".encode())
    keys = set()
    for content in (b"one", b"two"):
        (home / "é b.raw").write_bytes(content)
        keys.add(key_of(DIGITS, calibration=home / "list.txt"))
    assert len(keys) == 2


def test_arrays_are_keyed_by_value_shape_and_type():
    arrays = [np.zeros(4, "f4"), np.ones(4, "f4"), np.zeros((2, 2), "f4"), np.zeros(4, "i4"), np.zeros(4, "f4")]
    assert len({key_of(DIGITS, constants={"c": array}) for array in arrays}) == 4


def test_the_sdk_is_in_the_key(tmp_path):
    keys = set()
    for content in (b"one", b"two"):
        Sdk(tmp_path).library("QnnHtp").write_bytes(content)
        keys.add(key_of(DIGITS, sdk=tmp_path))
    assert len(keys) == 2


def test_a_package_of_builders_is_in_the_key(tmp_path, monkeypatch):
    keys = {key_of(DIGITS)}
    (record := tmp_path / "mine-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[qnnconv.op_builders]\nmine = my_builders\n")
    for source in ("A = 1", "A = 2"):
        (tmp_path / "my_builders.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        keys.add(key_of(DIGITS))
    assert len(keys) == 3


def test_what_no_key_covers_bypasses_the_cache(monkeypatch):
    side_outputs = [{name: "side"} for name in WRITTEN if name not in ("output", "report")]
    for options in [{"verbose": True}, {"inputs": iter([])}, *side_outputs]:
        with pytest.raises(Uncacheable):
            key_of(DIGITS, **options)
    monkeypatch.setitem(registry.REGISTERED, ("mine", "Op"), type("Mine", (builder.OpBuilder,), {}))
    with pytest.raises(Uncacheable):
        key_of(DIGITS)


def test_a_model_that_changes_during_the_conversion_is_not_kept(tmp_path):
    model = save_with_external_data(tmp_path / "m.onnx", normal(32, 32))
    qnnconv.convert(model, tmp_path / "m.bin", progress=lambda stage: (tmp_path / "weights.data").touch())
    assert not entries()


def test_no_damage_to_an_entry_is_served(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "out").mkdir()
    files = {"m.onnx": b"the model", "m.bin": b"its binary"}
    for name, content in files.items():
        (tmp_path / "in" / name).write_bytes(content)
    entry = Entry("a" * 64)
    entry.save(tmp_path / "in/m.onnx", {"size": 12345})
    [path] = entries()
    whole, served = path.read_bytes(), 0
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole))]
    for damaged in [b"", whole[: len(whole) // 2], *flipped, whole]:
        path.write_bytes(damaged)
        for file in (tmp_path / "out").iterdir():
            file.unlink()
        result = entry.restore(tmp_path / "out/m.onnx")
        found = {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()}
        assert (result, found) in [(None, {}), ({"size": 12345}, files)]
        served += result is not None
    assert result
    assert served < len(whole) / 2
    assert entry.restore(tmp_path / "out/other.onnx") is None
    path.rename(path.with_stem("b" * 64))
    assert Entry("b" * 64).restore(tmp_path / "out/m.onnx") is None


def test_a_miss_leaves_other_files_alone(tmp_path):
    (other := tmp_path / "notes.txt").write_text("mine")
    assert Entry("a" * 64).restore(tmp_path / "m.bin") is None
    assert other.read_text() == "mine"


def test_the_least_recently_used_entries_go_first(tmp_path, monkeypatch):
    monkeypatch.setenv("QNNCONV_CACHE_MB", "1")
    (draft := tmp_path / "m.bin").write_bytes(bytes(400_000))
    for letter in "ab":
        Entry(letter * 64).save(draft, {})
    for age, path in enumerate(entries()):
        os.utime(path, (age, age))
    assert Entry("a" * 64).restore(draft) == {}
    Entry("c" * 64).save(draft, {})
    draft.write_bytes(bytes(2_000_000))
    Entry("d" * 64).save(draft, {})
    assert [path.name[0] for path in entries()] == ["a", "c"]


def test_a_cache_that_cannot_be_written_does_no_harm(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("QNNCONV_CACHE_DIR", str(tmp_path / "file"))
    assert qnnconv.convert(DIGITS, tmp_path / "a.bin").size_bytes == (tmp_path / "a.bin").stat().st_size


def test_processes_that_race_for_one_entry_give_the_same_bytes_whatever_their_hash_seed(tmp_path):
    nodes = """
        n = LayerNormalization(x, g)  q = MatMul(n, a)  k = MatMul(n, b)  t = Transpose<perm = [0, 2, 1]>(k)
        s = MatMul(q, t)  p = Softmax(s)  v = MatMul(p, n)  e = Gather(a, i)  y = Add(v, e)  z = Relu(q)
    """
    inputs = {"x": normal(1, 8, 32), "i": np.arange(8)}
    weights = {"g": normal(32), "a": normal(32, 32, scale=0.1), "b": normal(32, 32, scale=0.1, seed=1)}
    onnx.save(make_model(nodes, inputs, "y z", **weights), tmp_path / "m.onnx")
    runs = [
        subprocess.Popen(
            [sys.executable, "-m", "qnnconv", tmp_path / "m.onnx", "-o", tmp_path / f"{seed}.bin", *flags],
            env=os.environ | {"PYTHONHASHSEED": str(seed)},
        )
        for seed, flags in enumerate([[], [], ["--no-cache"], ["--no-cache"]])
    ]
    assert [run.wait() for run in runs] == [0] * 4
    assert qnnconv.convert(tmp_path / "m.onnx", tmp_path / "hit.bin").cached
    assert len({path.read_bytes() for path in tmp_path.glob("*.bin")}) == 1
