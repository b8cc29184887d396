"""The default check, with known faults let loose on it."""

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from passes.errata.reproducers import REPRODUCERS, reproducer, rules_disabled
from support import assert_like_cpu, cpu_values, make_model, normal

import qnnconv
from qnnconv.cli import commands
from qnnconv.graph.errata import ERRATA
from qnnconv.passes.optimize import rounding
from qnnconv.search import repair
from qnnconv.search.remedies import fewest

WRONG_VALUES = [name for name in REPRODUCERS if ERRATA[name].seen.reproduces and not reproducer(name).slow]
WRONG_VALUES.remove("reduce_large_image_by_axes")  # each trial on its 4 million values takes several seconds
SHARDS = 2  # so that the cores share the work


def assert_right(case, folder):
    """A quantized output may be off by a few steps, or by fp16's rounding where a repair has it computed in that."""
    got = qnnconv.run(folder / "m.bin", case.inputs)
    if case.atol is None or np.abs(got["y"] - cpu_values(case.model, case.inputs)["y"]).max() > case.atol:
        assert_like_cpu(got, case.model, case.inputs, **({"floor": case.atol} if case.atol else {}))


@pytest.mark.parametrize("shard", range(SHARDS))
def test_with_an_erratum_off_its_reproducer_is_never_wrong_and_mostly_repaired(shard, tmp_path):
    names, refused = WRONG_VALUES[shard::SHARDS], []
    for name in names:
        case = reproducer(name)
        try:
            with rules_disabled(name):
                qnnconv.convert(
                    case.model, tmp_path / "m.bin", **case.options | {"inputs": case.inputs, "verify": None}
                )
        except qnnconv.UnsupportedModel:
            refused.append(name)
        else:
            assert_right(case, tmp_path)
    assert len(refused) <= 0.2 * len(names), refused


@pytest.mark.parametrize("blocks", [False, True])
def test_the_summary_names_the_node_and_the_repair(tmp_path, monkeypatch, blocks):
    if blocks:
        monkeypatch.setattr(repair.Builder, "extent", lambda *_: repair.Extent.BLOCKS)
    case = reproducer("separate_pad")
    with rules_disabled("separate_pad"):
        result = qnnconv.convert(case.model, tmp_path / "m.bin", soc="SA8255", cache=False)
    assert any(
        note.startswith("the SDK miscompiled 'y' (GlobalAveragePool), which is repaired") for note in result.notes
    )
    assert_right(case, tmp_path)


def test_compare_finds_a_fault_that_giving_out_tensors_hides(tmp_path):
    onnx.save(reproducer("separate_pad").model, tmp_path / "m.onnx")
    with rules_disabled("separate_pad"):
        done = CliRunner().invoke(commands, ["compare", str(tmp_path / "m.onnx"), "--soc", "SA8255"])
    assert done.exit_code == 1
    assert "The SDK miscompiles node 'y'" in done.output and "No layer is below" not in done.output


def test_a_fault_with_no_cure_is_refused_at_its_node(tmp_path):
    case = reproducer("order_ties")
    with rules_disabled("order_ties"), pytest.raises(qnnconv.UnsupportedModel, match=r"\(TopK\): the SDK miscompiles"):
        qnnconv.convert(case.model, tmp_path / "m.bin", inputs=case.inputs, cache=False)
    assert not list(tmp_path.iterdir())


def test_a_refusals_advice_works(tmp_path):
    inputs = {"x": np.rint(normal(4, 64))}
    model = make_model("a = Relu(x) values, y = TopK(a, k)", inputs, k=[20])
    with rules_disabled("order_ties"):
        with pytest.raises(qnnconv.UnsupportedModel, match=r"-o FILE\.onnx and --cpu-fallback"):
            qnnconv.convert(model, tmp_path / "m.bin", inputs=inputs, cache=False)
        result = qnnconv.convert(model, tmp_path / "m.onnx", inputs=inputs, cache=False, cpu_fallback=True, verify=True)
    assert result.snr_db == {"y": 300}


def test_an_unsound_rewrite_is_found_and_left_out(tmp_path, monkeypatch):
    def drop_tanh(y):
        return y.inputs[0]

    monkeypatch.setattr(rounding.rules, "entries", [*rounding.rules.entries, (("Tanh",), drop_tanh)])
    inputs = {"x": normal(1, 16, 32)}
    model = make_model("a = MatMul(x, w)  t = Tanh(a)  y = MatMul(t, w)", inputs, w=normal(32, 32, scale=0.3))
    result = qnnconv.convert(model, tmp_path / "m.bin", cache=False)
    assert "the rewrite drop_tanh would spoil this model, and is left out" in result.notes
    assert result.rewrites["linear_as_conv"]
    assert_like_cpu(qnnconv.run(tmp_path / "m.bin", inputs), model, inputs)


@pytest.mark.parametrize("needed", [{0}, {19}, {3, 11}, {0, 1, 2}])
def test_fewest_finds_just_what_is_needed(needed):
    assert set(fewest(range(20), lambda items: needed <= set(items))) == needed
