"""Damaged models, from a seed."""

import random

import numpy as np
import onnx

from support import make_model, normal

_ODD_NUMBERS = [0, 1, -1, 2, 3, -7, 64, 2**31, 2**40, -(2**63), 2**63 - 1]
_OPS = [schema.name for schema in sorted(onnx.defs.get_all_schemas(), key=lambda s: s.name) if not schema.domain]

NODES = """
    c = Conv<pads=[1,1,1,1], strides=[1,1], group=1>(x, w)  p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c)
    s = Shape(p)  n = Gather<axis=0>(s, zero)  r = Reshape(p, shape)  t = Transpose<perm=[1,0,2]>(r)
    cut = Slice(t, zero, two, zero)  seq, h = GRU<hidden_size=2>(cut, gw, gr)  soft = Softmax<axis=-1>(h)
    act = local.Twice<slope=0.5>(soft)
    pick = If<then_branch = a () => (u) { u = Relu(act) }, else_branch = b () => (v) { v = Shrink(act) }>(flag)
    y, all = Loop<body = b (int64 i, bool go, float[1,1,2] z) => (go2, z2, row) {
        go2 = Identity(go)  z2 = Add(z, pick)  row = Neg(z) }>(two, flag2, pick)
    z = Concat<axis=0>(n, s)"""


def healthy():
    weights = {"w": normal(3, 2, 3, 3), "gw": normal(1, 6, 4), "gr": normal(1, 6, 2)}
    numbers = {"zero": [0], "two": [2], "shape": [1, 3, -1], "flag2": True}
    model = make_model(NODES, {"x": normal(1, 2, 4, 4), "flag": True}, "y all z", **weights, **numbers)
    header = '<domain: "local", opset_import: ["": 21]>'
    body = "Twice <slope> (a) => (b) { c = LeakyRelu<alpha: float = @slope>(a)  b = Add(c, c) }"
    model.functions.append(onnx.parser.parse_function(header + body))
    return model


def damaged_bytes(content, seed):
    rng, data = random.Random(seed), bytearray(content)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(min(len(data), 1500)) if rng.random() < 0.7 else -rng.randrange(1, min(len(data), 400))
        data[at] = rng.choice([rng.randrange(256), data[at] ^ 1 << rng.randrange(8), 0, 255])
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.05 else data)


def damaged_model(model, seed):
    """Still a protobuf, but with a field or two changed."""
    rng, copy = random.Random(seed), onnx.ModelProto.FromString(model.SerializeToString())
    for _ in range(rng.randint(1, 2)):
        message, field = rng.choice(list(_fields(copy)))
        _damage(message, field, rng, [name for node in copy.graph.node for name in (*node.input, *node.output)])
    return copy


def _fields(message):
    for field, value in message.ListFields():
        yield message, field
        if field.type == field.TYPE_MESSAGE:
            for item in value if hasattr(value, "extend") else [value]:
                yield from _fields(item)


def _damage(message, field, rng, names):
    value = getattr(message, field.name)
    if field.type == field.TYPE_STRING:
        other = rng.choice(_OPS if field.name == "op_type" else [*names, "", "\0"])
    elif field.type == field.TYPE_BYTES:
        other = np.int64([rng.choice(_ODD_NUMBERS) for _ in range(rng.choice([1, 1, 3]))]).tobytes()
    else:
        small = field.type in (field.TYPE_INT32, field.TYPE_ENUM)
        other = rng.randrange(14 if field.type == field.TYPE_ENUM else 30) if small else rng.choice(_ODD_NUMBERS)
    if rng.random() < 0.15 or (field.type == field.TYPE_MESSAGE and not hasattr(value, "extend")):
        message.ClearField(field.name)
    elif not hasattr(value, "extend"):
        setattr(message, field.name, other)
    elif (choice := rng.random()) < 0.3 or (field.type == field.TYPE_MESSAGE and choice < 0.6):
        del value[rng.randrange(len(value))]
    elif choice < 0.5 or field.type == field.TYPE_MESSAGE:
        value.append(rng.choice(list(value)))
    else:
        value[rng.randrange(len(value))] = other
