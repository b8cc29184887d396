import numpy as np
import pytest
from onnx import TensorProto, helper
from support import assert_like_cpu, htp_values, normal
from support.nodes import Fixed, Node, check_nodes, model_of

import qnnconv

ANGLES = np.outer(np.arange(24), 0.7 ** np.arange(8)).astype(np.float32)
COS, SIN = Fixed(np.cos(ANGLES)), Fixed(np.sin(ANGLES))


def ints(*values):
    return np.array(values, np.int32)


def qkv(batch, tokens, keys, widths=(32, 32, 32)):
    return [normal(batch, n, width, seed=i) for i, (n, width) in enumerate(zip((tokens, keys, keys), widths))]


def grouped(tokens, cached, total, lengths, *more, packed=False, fixed=False, **attributes):
    batch = len(lengths)
    new = [normal(batch, tokens, 128), None, None] if packed else qkv(batch, tokens, tokens, (64, 32, 32))
    past = [normal(batch, 2, cached, 16, seed=seed) if cached else None for seed in (3, 4)]
    last = ints(*lengths) - 1
    return Node(
        "com.microsoft.GroupQueryAttention", *new, *past, Fixed(last) if fixed else last, Fixed(np.int32(total)), *more,
        outputs=3, num_heads=4, kv_num_heads=2, **attributes,
    )  # fmt: skip


def test_group_query_attention():
    check_nodes(
        grouped(5, 0, 5, [5, 5]),
        grouped(1, 6, 7, [7, 4], packed=True),
        grouped(3, 6, 9, [9], fixed=True, scale=0.2),
        grouped(1, 16, 9, [9, 2], COS, SIN, do_rotary=1),
        grouped(4, 16, 11, [11], COS, SIN, do_rotary=1, rotary_interleaved=1, packed=True),
        grouped(4, 16, 4, [4, 4], COS, SIN, do_rotary=1),
        grouped(2, 8, 7, [7], COS, SIN, np.array([[9, 3]]), do_rotary=1),
        grouped(4, 16, 11, [11], local_window_size=3, softcap=1.5),
        grouped(3, 8, 7, [7], None, None, None, normal(1, 4, 3, 7)),
        grouped(3, 8, 7, [7], None, None, None, None, Fixed(normal(4))),
        grouped(3, 8, 7, [7], smooth_softmax=1),
        grouped(3, 8, 7, [7], causal=0),
    )


def test_multi_head_attention():
    def node(*inputs, **attributes):
        return Node("com.microsoft.MultiHeadAttention", *inputs, num_heads=4, **attributes)

    bias, past = Fixed(normal(96)), [normal(2, 4, 3, 8, seed=seed) for seed in (5, 6)]
    check_nodes(
        node(*qkv(2, 5, 7, (32, 32, 16)), Fixed(normal(80)), ints([1] * 7, [1] * 3 + [0] * 4)),
        node(*qkv(2, 5, 5), bias, ints(5, 2), normal(1, 4, 5, 5), scale=0.3),
        node(*qkv(2, 2, 2), None, None, None, *past, outputs=3, unidirectional=1),
        node(*qkv(2, 2, 2), bias, None, None, *past, outputs=3),
        node(normal(2, 1, 32), *past, bias),
        node(*qkv(2, 5, 7), None, (normal(2, 5, 7) > -1).astype(np.int32)),
    )


def test_packed_multi_head_attention():
    q, k, v = parts = qkv(2, 5, 5)
    packed, op = np.stack([x.reshape(2, 5, 4, 8) for x in parts], 3), "com.microsoft.MultiHeadAttention"
    check_nodes(
        Node(op, packed, num_heads=4),
        Node(op, q, packed[:, :, :, 1:], num_heads=4),
        reference=[Node(op, q, k, v, num_heads=4)] * 2,
    )


def test_attention_with_projections():
    def node(*inputs, width=96, **attributes):
        weights = Fixed(normal(24, width, scale=0.2)), Fixed(normal(width))
        return Node("com.microsoft.Attention", normal(2, 5, 24), *weights, *inputs, num_heads=4, **attributes)

    check_nodes(
        node(ints(5, 3)),
        node(ints(5, 4, 0, 2)),
        node(ints([1, 1, 1, 0, 0], [0, 1, 0, 1, 1]), None, normal(2, 4, 5, 5)),
        node(None, normal(2, 2, 4, 3, 8), outputs=2, unidirectional=1),
        node(width=80, qkv_hidden_sizes=[32, 32, 16]),
    )


def test_rotary_embeddings():
    at, op = np.array([[3, 4, 9], [0, 1, 23]]), "com.microsoft.RotaryEmbedding"
    check_nodes(
        Node(op, normal(2, 3, 64), at, COS, SIN),
        Node(op, normal(2, 4, 3, 16), np.array([5]), COS, SIN, interleaved=1),
        Node(op, normal(2, 3, 64), at, COS, SIN, num_heads=2, rotary_embedding_dim=16),
        Node("RotaryEmbedding", normal(2, 3, 64), COS, SIN, at, num_heads=2, rotary_embedding_dim=16, interleaved=1),
        Node("RotaryEmbedding", normal(2, 4, 3, 16), COS.value[at], SIN.value[at]),
        opset=23,
    )


def test_standard_attention():
    heads = {"q_num_heads": 4, "kv_num_heads": 2}
    new, past = qkv(2, 3, 5, (32, 16, 16)), [normal(2, 2, 4, 8, seed=seed) for seed in (5, 6)]
    blind_row = np.array([[1, 0, 1, 1, 0], [0] * 5, [1] * 5], bool)
    check_nodes(
        Node("Attention", *new, is_causal=1, softcap=2.0, **heads),
        Node("Attention", *new, blind_row, **heads),
        Node("Attention", *new, np.where(blind_row, normal(3, 5), -np.inf), **heads),
        Node("Attention", *new, normal(3, 9), *past, outputs=4, qk_matmul_output_mode=3, **heads),
        Node("Attention", *new, None, None, None, np.array([4, 3]), is_causal=1, **heads),
        Node("TensorScatter", normal(2, 2, 6, 8), normal(2, 2, 2, 8), np.array([0, 3])),
        Node("TensorScatter", normal(2, 6, 8), normal(2, 3, 8), np.array([11, 4]), mode="circular"),
        opset=24,
    )


def test_a_quantized_cache_is_refused_by_name():
    with pytest.raises(qnnconv.QnnconvError, match="k_quant_type is not built"):
        htp_values(*model_of([grouped(1, 6, 7, [7], k_quant_type="PER_TENSOR")]))


def test_a_run_time_total_length_takes_the_declared_cache_length():
    node = grouped(1, 16, 9, [9])
    node.inputs = (*node.inputs[:6], ints(9))
    model, feeds = model_of([node])
    with pytest.raises(qnnconv.QnnconvError, match="total_sequence_length is only known at run time"):
        htp_values(model, feeds)
    present = model.graph.output[1]
    present.CopyFrom(helper.make_tensor_value_info(present.name, TensorProto.FLOAT, (1, 2, 16, 16)))
    assert_like_cpu(htp_values(model, feeds), model, feeds)
