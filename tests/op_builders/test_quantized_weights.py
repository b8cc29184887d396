"""Quantized weights beside float activations: blocks, packed formats and dynamic quantization."""

import ml_dtypes
import numpy as np
import pytest
from onnxruntime.quantization import QuantType, quantize_dynamic
from support import assert_close, assert_like_cpu, check_on_htp, cpu_values, htp_values, make_model, normal
from support.qdq import errors, lowered, through_file

from op_builders.dequantize_packed import FORMATS

RNG = np.random.default_rng(0)


def random_bytes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_matmul_n_bits(bits):
    """With default, packed and float zero points; the last has a short final block."""
    op = f"com.microsoft.MatMulNBits<bits={bits}, N=24, block_size=32"
    nodes = f"plain = {op}, K=96>(x, w, s) packed = {op}, K=96>(x, w, s, z, , b) short = {op}, K=80>(u, w, s, z)"
    inputs = {"x": normal(2, 5, 96), "u": normal(3, 80)}
    constants = {"w": random_bytes(24, 3, 4 * bits), "s": normal(72, scale=2.0**-bits), "b": normal(24)}
    constants["z"] = random_bytes(24 * -(-3 * bits // 8))
    if bits == 4:
        nodes += f" real = {op}, K=96>(x, w, s, f)"
        constants["f"] = normal(72, seed=1) + 8
    model = make_model(nodes, inputs, "plain packed short" + " real" * (bits == 4), **constants)
    weights = [op.inputs[1].encoding for op in lowered(model) if op.op == "Conv2d"]
    assert [each.bits for each in weights if each] == [bits] * 3
    assert max(errors(model, inputs).values()) < 2e-3


def test_gather_block_quantized():
    op = "com.microsoft.GatherBlockQuantized<block_size=16"
    check_on_htp(
        f"a = {op}>(packed, ids, s) b = {op}>(packed, ids, s, z) "
        f"c = {op}>(nibbles, ids, s) d = {op}, bits=8>(full, ids, s)",
        {"ids": [[3, 0, 9, -1]]}, "a b c d", packed=random_bytes(10, 24), s=normal(10, 3), z=random_bytes(10, 2),
        nibbles=RNG.integers(-8, 8, (10, 48)).astype(ml_dtypes.int4), full=random_bytes(10, 48),
    )  # fmt: skip


@pytest.mark.parametrize(("weights", "per_channel"), [(QuantType.QUInt8, False), (QuantType.QInt8, True)])
def test_dynamic_quantization_runs_as_plain_products(weights, per_channel):
    nodes = """
        p = MatMul(x, m)  dense = Add(p, mb)  conv = Conv<pads=[1,1,1,1]>(image, w, b)  line = Conv(x, w1)
        recurrent = LSTM<hidden_size=8>(x, lw, lr)
    """
    inputs = {"x": normal(3, 5, 64, scale=3), "image": normal(1, 4, 6, 6)}
    constants = {"m": normal(64, 16), "mb": normal(16), "w": normal(8, 4, 3, 3), "b": normal(8), "w1": normal(4, 5, 3)}
    constants |= {"lw": normal(1, 32, 64, scale=0.03), "lr": normal(1, 32, 8, scale=0.3)}
    model = make_model(nodes, inputs, "dense conv line recurrent", **constants)
    model = through_file(quantize_dynamic, model, weight_type=weights, per_channel=per_channel, reduce_range=True)
    assert {"MatMulInteger", "ConvInteger", "DynamicQuantizeLSTM"} <= {node.op_type for node in model.graph.node}
    assert not [op for op in lowered(model) if op.dtype == np.int32]
    assert max(errors(model, inputs).values()) < 1e-2


def test_large_table_of_bytes():
    inputs = {"ids": [[3, 0, 4095, -1]]}
    nodes = "table = DequantizeLinear(codes, s, z)  y = Gather(table, ids)"
    model = make_model(nodes, inputs, codes=random_bytes(4096, 128), s=0.01, z=np.uint8(99))
    (table,) = (op.inputs[0] for op in lowered(model) if op.op == "Gather")
    assert (table.dtype, table.shape) == (np.uint8, (4096, 128))
    assert errors(model, inputs)["y"] < 1e-6


def test_fused_dynamic_ops():
    nodes = """
        fused = com.microsoft.DynamicQuantizeMatMul(x, w, s, z, b)
        q, qs, qz = DynamicQuantizeLinear(x)  scaled = com.microsoft.MatMulIntegerToFloat(q, w, qs, s, qz, z, b)
        embedded, count = com.microsoft.QEmbedLayerNormalization(ids, , w, w, , z, z, , t, t, , t, t, o, o, , o, o)
        attended = com.microsoft.QAttention<num_heads=2>(q, w, b, qs, s, , qz, z)
    """
    inputs = {"x": normal(1, 6, 16), "ids": np.int32([[3, 15, 0]])}
    constants = {"w": random_bytes(16, 48), "s": abs(normal(48, scale=2e-3)), "z": random_bytes(48), "b": normal(48)}
    model = make_model(nodes, inputs, "fused scaled embedded attended", t=0.01, o=np.uint8(120), **constants)
    assert max(errors(model, inputs).values()) < 1e-2


def test_packed_formats():
    nodes, inputs = 'k = DequantizePacked<format="gguf:q4_k", shape=[256]>(stored) y = Add(x, k)', {"x": normal(256)}
    for at, (name, (size, _)) in enumerate(FORMATS.items()):
        nodes += f' y{at} = DequantizePacked<format="{name}", shape=[3, 32]>(b{at})'
        blocks = random_bytes(3, size)
        blocks[:, :4] = normal(3, 2, scale=0.1).astype(np.float16).view(np.uint8) if size > 17 else 125
        inputs[f"b{at}"] = blocks.ravel()
    stored = np.concatenate([np.float16([0.01, 0.02]).view(np.uint8), random_bytes(140)])
    model = make_model(nodes, inputs, " ".join(["y", *(f"y{at}" for at in range(len(FORMATS)))]), 29, stored=stored)
    # A row is a block. Its scale and offset arrive as bytes, which `term_sizes` cannot nudge.
    assert_close(htp_values(model, inputs, inputs=inputs), cpu_values(model, inputs), 2e-3)


def test_pack_and_unpack():
    ways = ["bits=3", "bits=5, axis=0", "radix=3, group_size=5", "radix=3, group_size=17"]
    nodes, counts = "", {"n1": 7, "n0": 23, "n2": 23, "n3": 23}
    for at, way in enumerate(ways):
        nodes += f" p{at} = Pack<{way}, output_type={12 if at % 2 else 2}>(x) u{at} = Unpack<{way}>(p{at}, n{at})"
    check_on_htp(nodes, {"x": random_bytes(7, 23) % 3}, "p0 p1 p2 p3 u0 u1 u2 u3", 29, **counts)


@pytest.mark.parametrize("zero_points", ["", "z"])
def test_matmul_n_bits_with_shuffled_groups(zero_points):
    """With g_idx, as GPTQ writes it, the input channels that share a scale are not neighbours.

    The reference is a plain product, as ONNX Runtime 1.32 departs from the op's definition with packed zero points.
    """

    def nibbles(packed):
        return np.stack([packed & 15, packed >> 4], -1).reshape(24, -1).astype(np.float32)

    inputs = {"x": normal(5, 128)}
    groups = np.random.default_rng(0).permutation(np.arange(128, dtype=np.int32) // 32)
    w, scales, zeros = random_bytes(24, 4, 16), normal(24, 4, scale=1 / 16), random_bytes(24, 2)
    nodes = f"y = com.microsoft.MatMulNBits<bits=4, N=24, K=128, block_size=32>(x, w, s, {zero_points}, g_idx)"
    got = htp_values(make_model(nodes, inputs, w=w, s=scales, z=zeros, g_idx=groups), inputs)
    real = (nibbles(w) - (nibbles(zeros)[:, groups] if zero_points else 8)) * scales[:, groups]
    assert_like_cpu(got, make_model("y = MatMul(x, w)", inputs, w=real.T), inputs)


def test_a_product_of_16_bit_integers_is_exact():
    inputs = {"a": np.int16(normal(5, 40, scale=3000))}
    check_on_htp("y = com.microsoft.MatMulInteger16(a, b)", inputs, b=np.int16(normal(40, 3, scale=3000)))
