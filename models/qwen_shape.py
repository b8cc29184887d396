"""Write a decoder of Qwen 1.8B's shape with random weights, in the form that ONNX Runtime GenAI's builder gives.

    python models/qwen_shape.py FOLDER [--layers 24] [--vocabulary 151936]

It takes 7.3 GB on disk, and little memory, where the real exporter would need the whole model twice.
"""

import argparse
import math
import tarfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

WIDTH, HEADS, FFN, POSITIONS = 2048, 16, 5504, 4096
HEAD = WIDTH // HEADS
FIXTURES = Path(__file__).parents[1] / "tests/llm/exports/qwen2.tar.xz"


class Writer:
    def __init__(self, data):
        self.data, self.nodes, self.weights = data, [], []
        self.random = np.random.default_rng(0)
        self.pool = self.random.standard_normal(2**23 + 1, np.float32) * 0.02

    def stored(self, shape, pieces):
        start = self.data.tell()
        for piece in pieces:
            self.data.write(piece.astype(np.float32, copy=False).data)
        tensor = TensorProto(name=f"w{len(self.weights)}", dims=shape, data_type=TensorProto.FLOAT)
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in {"location": "model.onnx.data", "offset": start}.items():
            tensor.external_data.add(key=key, value=str(value))
        self.weights.append(tensor)
        return tensor.name

    def weight(self, *shape, mean=0):
        """Runs of one pool from random places: quick, and no two tensors are equal, which the SDK would store once."""
        size, run = math.prod(shape), 2**20 - 1
        starts = self.random.integers(len(self.pool) - run, size=-(-size // run))
        return self.stored(shape, (self.pool[at:][: min(run, size - i * run)] + mean for i, at in enumerate(starts)))

    def op(self, op, *inputs, outputs=None, **attributes):
        outputs = outputs or [f"t{len(self.nodes)}"]
        self.nodes.append(helper.make_node(op, inputs, outputs, **attributes))
        return outputs[0]

    def norm(self, x):
        return self.op("SimplifiedLayerNormalization", x, self.weight(WIDTH, mean=1), epsilon=1e-6, axis=-1)

    def linear(self, x, *shape, **keywords):
        return self.op("MatMul", x, self.weight(*shape), **keywords)

    def layer(self, x, pasts, presents, shared):
        qkv = self.op("Add", self.linear(self.norm(x), WIDTH, 3 * WIDTH), self.weight(3 * WIDTH))
        settings = {"num_heads": HEADS, "kv_num_heads": HEADS, "do_rotary": 1, "domain": "com.microsoft"}
        mixed = self.op("GroupQueryAttention", qkv, "", "", *pasts, *shared, outputs=[f"{x}a", *presents], **settings)
        x = self.op("Add", x, self.linear(mixed, WIDTH, WIDTH))
        normed = self.norm(x)
        gate, up = self.linear(normed, WIDTH, FFN), self.linear(normed, WIDTH, FFN)
        gated = self.op("Mul", self.op("Mul", gate, self.op("Sigmoid", gate)), up)
        return self.op("Add", x, self.linear(gated, FFN, WIDTH))


def write_model(folder, layers=24, vocabulary=151_936):
    folder.mkdir(parents=True, exist_ok=True)
    pasts, presents = (
        [[f"{stem}.{n}.key", f"{stem}.{n}.value"] for n in range(layers)] for stem in ("past_key_values", "present")
    )
    with (folder / "model.onnx.data").open("wb") as data:
        w = Writer(data)
        total = w.op("Cast", w.op("ReduceSum", "attention_mask", keepdims=0), to=TensorProto.INT32)
        last = w.op("Sub", total, w.op("Constant", value=helper.make_tensor("", TensorProto.INT32, [1], [1])))
        angles = np.arange(POSITIONS)[:, None] * 1e6 ** -np.linspace(0, 1, HEAD // 2, endpoint=False)
        shared = [last, total, *(w.stored(angles.shape, [wave(angles)]) for wave in (np.cos, np.sin))]
        x = w.op("Gather", w.weight(vocabulary, WIDTH), "input_ids")
        for past, present in zip(pasts, presents):
            x = w.layer(x, past, present, shared)
        w.linear(w.norm(x), WIDTH, vocabulary, outputs=["logits"])
    info = helper.make_tensor_value_info
    inputs = [info("input_ids", TensorProto.INT64, [1, "new"]), info("attention_mask", TensorProto.INT64, [1, "all"])]
    inputs += [info(name, TensorProto.FLOAT, [1, HEADS, "past", HEAD]) for pair in pasts for name in pair]
    outputs = [info(name, TensorProto.FLOAT, None) for pair in [["logits"], *presents] for name in pair]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(w.nodes, "qwen_shape", inputs, outputs, w.weights)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), folder / "model.onnx")
    with tarfile.open(FIXTURES) as archive:
        (folder / "tokenizer.json").write_bytes(archive.extractfile("qwen2-genai/tokenizer.json").read())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--vocabulary", type=int, default=151_936)
    write_model(**vars(parser.parse_args()))
