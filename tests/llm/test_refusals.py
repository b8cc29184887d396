import json
import shutil

import numpy as np
import onnx
import pytest
from support import make_model, normal

import qnnconv
from qnnconv.llm.sampling import Sampler
from qnnconv.llm.text import render_chat


@pytest.mark.parametrize(("attribute", "value"), [("local_window_size", 40), ("softcap", 30.0)])
def test_other_kinds_of_attention_are_refused(exports, tmp_path, attribute, value):
    folder = shutil.copytree(exports / "llama-genai", tmp_path / "model")
    model = onnx.load(folder / "model.onnx")
    last = [node for node in model.graph.node if node.op_type == "GroupQueryAttention"][-1]
    next(each for each in last.attribute if each.name == attribute).CopyFrom(
        onnx.helper.make_attribute(attribute, value)
    )
    onnx.save(model, folder / "model.onnx")
    with pytest.raises(qnnconv.UnsupportedModel, match=r"past_key_values\.2\.key.*not plain causal"):
        qnnconv.convert_llm(folder, tmp_path / "out", context=64)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": 129}, "only 128 positions"),
        ({"context": 32, "chunk": 32}, "shorter than the context"),
        ({"context": 0}, "positive"),
        ({"precision": "w8a16"}, "--calibration"),
    ],
)
def test_wrong_options(exports, tmp_path, options, message):
    with pytest.raises(qnnconv.UsageError, match=message):
        qnnconv.convert_llm(exports / "gpt2-optimum", tmp_path, **options)


def test_a_model_with_no_cache(tmp_path):
    onnx.save(make_model("y = Relu(x)", {"x": normal(2)}), tmp_path / "model.onnx")
    with pytest.raises(qnnconv.QnnconvError, match="not a decoder with a KV cache"):
        qnnconv.convert_llm(tmp_path, tmp_path / "out")


def test_only_an_earlier_bundle_is_replaced(exports, bundle, tmp_path):
    with pytest.raises(qnnconv.UsageError, match="new or empty folder"):
        qnnconv.convert_llm(exports / "gpt2-optimum", exports / "gpt2-optimum")
    folder = shutil.copytree(bundle("llama-genai"), tmp_path / "out")
    (folder / "mine.txt").touch()
    manifest = qnnconv.convert_llm(exports / "gpt2-optimum", folder, context=8, emulator=False)
    assert {path.name for path in folder.iterdir()} == {"mine.txt", "manifest.json", *manifest.files}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2"),
        ({"chunk": 8}, "does not fit"),
        ({"parts": 3}, "damaged"),
        ({"tables": {"embedding": "../embedding.npy"}}, "outside the bundle"),
        ({"tables": {"embedding": "gone.npy"}}, "incomplete"),
    ],
)
def test_damaged_bundles(bundle, tmp_path, change, message):
    path = shutil.copytree(bundle("llama-genai"), tmp_path / "out") / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change), encoding="utf-8-sig")
    with pytest.raises(qnnconv.QnnconvError, match=message):
        qnnconv.Generator(path.parent)


@pytest.mark.parametrize("template", [None, "{{ raise_exception('no') }}", "{{ messages.__class__.__mro__ }}", "{% if"])
def test_templates_that_cannot_be_applied(template):
    with pytest.raises(qnnconv.QnnconvError, match="chat template"):
        render_chat(template, {}, [{"role": "user", "content": "Hi"}])


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ((None, None, None), [0, 1, 0]),
        ((1, None, None), [0.1, 0.6, 0.3]),
        ((0.5, None, None), [1 / 46, 36 / 46, 9 / 46]),
        ((None, 2, None), [0, 2 / 3, 1 / 3]),
        ((None, None, 0.7), [0, 2 / 3, 1 / 3]),
    ],
)
def test_sampling(settings, shares):
    sampler = Sampler(*settings, seed=0)
    drawn = [sampler(np.log([0.1, 0.6, 0.3])) for _ in range(1000)]
    np.testing.assert_allclose(np.bincount(drawn, minlength=3) / 1000, shares, atol=0.04)
