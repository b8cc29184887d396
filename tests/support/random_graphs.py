"""Random small models. Each node is tried in ONNX Runtime, and kept only if it is valid and fp16 can follow it."""

import math

import numpy as np
import onnxruntime as ort
from onnx import helper, numpy_helper

TYPES = [np.float32] * 5 + [np.int64, np.int64, np.int32, np.uint8, np.int8, np.float16, bool]
LENGTHS = [1, 1, 2, 2, 3, 4, 5, 8, 9, 16, 33, 40, 70]
STEMS = ["t_", "op_", "a/b:", "a.b.", "a b ", "é", "x_out_", "", "Cast_int32_"]
MAX_ELEMENTS = 30000
UNARY = ["Abs", "Neg", "Sign", "Relu", "Floor", "Ceil", "Round", "Not", "Identity", "Hardmax", "BitwiseNot"]
BINARY = ["Add", "Sub", "Mul", "Add", "Mul", "Div", "Max", "Min", "Mod", "PRelu", "And", "Xor", "BitwiseOr"]
COMPARING = ["Equal", "Less", "GreaterOrEqual"]
# fp16 only approximates these, so nothing reads their results: a comparison after one could fall either way.
SMOOTH = ["Sigmoid", "Tanh", "Softmax", "LogSoftmax", "Erf", "Softplus", "Elu", "Sin", "Atan", "Sqrt", "HardSwish"]
INEXACT = {*SMOOTH, "Div", "ReduceMean", "ReduceL2", "ReduceLogSumExp"}


class RandomGraph:
    def __init__(self, random, length):
        self.random, self.nodes, self.values, self.pool = random, [], {}, []
        self.inputs, self.constants = [], []
        self.rng = np.random.default_rng(random.randrange(2**32))
        self.pool += [self.given(self.array(self.shape(), random.choice(TYPES)), True) for _ in range(2)]
        makers = [getattr(self, name) for name in dir(self) if name.startswith("make_")]
        makers += [self.make_binary, self.make_binary, self.make_reshape, self.make_transpose]
        for _ in range(length):
            x = random.choice(self.pool[-3:] if random.random() < 0.7 else self.pool)
            if (maker := random.choice(makers)) in (self.make_unary, self.make_cast) or self.values[x].ndim:
                maker(x, self.values[x])

    def model(self, outputs=None):
        read = {name for node in self.nodes for name in node.input}
        made = [name for node in self.nodes for name in node.output]
        outputs = outputs or [name for name in made if name not in read or name.endswith("7")] or self.inputs[:1]
        outputs = [name for name in outputs if self._fits_edge(self.values[name])] or self.inputs[:1]
        return self._model(self.nodes, self.inputs, self.constants, outputs)

    def feeds(self):
        return {name: self.values[name] for name in self.inputs}

    @staticmethod
    def _fits_edge(value):
        return value.size and not (value.ndim == 5 and value.dtype in (np.int8, np.int64))

    def _model(self, nodes, inputs, constants, outputs):
        ports = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name in inputs
            for x in [self.values[name]]
        ]
        stored = [numpy_helper.from_array(self.values[name], name) for name in constants]
        graph = helper.make_graph(nodes, "random", ports, map(helper.make_empty_tensor_value_info, outputs), stored)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)

    def name(self):
        name = f"{self.random.choice(STEMS)}{len(self.values)}"
        self.values[name] = None
        return name

    def shape(self):
        shape = [self.random.choice(LENGTHS) for _ in range(self.random.choice([0, 1, 2, 2, 3, 3, 4, 4, 5, 6]))]
        while math.prod(shape) > MAX_ELEMENTS // 4:
            shape[shape.index(max(shape))] = 2
        return shape

    def array(self, shape, dtype):
        whole = self.rng.integers(-6, 7, shape)
        return np.asarray(
            whole > 0 if dtype in (bool, np.bool_) else whole / 2 if np.dtype(dtype).kind == "f" else whole
        ).astype(dtype)

    def given(self, value, may_vary=False):
        """A new constant or, often where that is allowed, a new input."""
        name, value = self.name(), np.asarray(value)
        varies = may_vary and self._fits_edge(value) and (len(self.inputs) < 2 or self.random.random() < 0.5)
        (self.inputs if varies else self.constants).append(name)
        self.values[name] = value
        return name

    def partner(self, value, dtype=None):
        """An operand that broadcasts with `value`."""
        dtype = dtype or value.dtype
        fitting = [name for name in self.pool if self.values[name].dtype == dtype and self._broadcasts(name, value)]
        if fitting and self.random.random() < 0.5:
            return self.random.choice(fitting)
        shape = [size if self.random.random() < 0.6 else 1 if size > 1 else 3 for size in value.shape]
        return self.given(
            self.array(shape[self.random.randint(0, value.ndim) * self.random.randint(0, 1) :], dtype), True
        )

    def _broadcasts(self, name, value):
        pairs = zip(self.values[name].shape[::-1], value.shape[::-1])
        return (
            all(a == b or 1 in (a, b) for a, b in pairs) and np.broadcast(self.values[name], value).size < MAX_ELEMENTS
        )

    def add(self, op, *inputs, outputs=1, **attributes):
        names = [self.name() for _ in range(outputs)]
        node = helper.make_node(op, inputs, names, self.random.choice(["", "node", names[0]]), **attributes)
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        feeds = {name: self.values[name] for name in inputs}
        try:
            results = ort.InferenceSession(self._model([node], feeds, [], names).SerializeToString(), options).run(
                None, feeds
            )
        except Exception:  # the op does not take these types or shapes
            return
        for y in results:
            real = y.astype(np.float64)
            limit, rounds = (1000, True) if y.dtype.kind == "f" else (2**14, False)
            if y.size > MAX_ELEMENTS or not np.all(abs(real) < limit):
                return
            if rounds and (
                abs(real).max(initial=0) < 0.1 if op in INEXACT else np.any(real.astype(np.float16) != real)
            ):
                return
        node.name = node.name and f"{node.name}_{len(self.nodes)}"
        self.nodes.append(node)
        self.values.update(zip(names, results))
        for name, y in zip(names, results):
            cancels = op == "ReduceSum" and not y.all()  # the HTP leaves a trace of the terms in place of zero
            if y.size and not (y.dtype.kind == "f" and (op in INEXACT or cancels)):
                self.pool.append(name)

    def axis(self, value):
        return self.random.randrange(-value.ndim, value.ndim)

    def indices(self, size, shape):
        return self.given(self.rng.integers(-size, size, shape), True)

    def make_unary(self, x, value):
        self.add(self.random.choice(UNARY + SMOOTH), x)

    def make_cast(self, x, value):
        dtype = np.dtype(self.random.choice(TYPES))
        if not (value.dtype.kind == "f" and dtype in (np.int8, np.uint8)):  # beyond the range it is undefined
            self.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))

    def make_binary(self, x, value):
        op, operands = self.random.choice(BINARY + COMPARING), self.random.sample([x, self.partner(value)], 2)
        if op not in ("Div", "Mod") or self.values[operands[1]].all():
            self.add(op, *operands)

    def make_where(self, x, value):
        self.add("Where", self.partner(value, bool), x, self.partner(value))

    def make_clip(self, x, value):
        self.add("Clip", x, *(self.given(bound, True) for bound in np.sort(self.array([2], value.dtype))))

    def make_reshape(self, x, value):
        shape, rest = [], value.size
        for _ in range(self.random.randrange(6)):
            shape.append(self.random.choice([size for size in range(1, 71) if rest % size == 0]))
            rest //= shape[-1]
        shape.insert(self.random.randint(0, len(shape)), -1)
        self.add("Reshape", x, self.given(shape))

    def make_transpose(self, x, value):
        self.add("Transpose", x, perm=self.random.sample(range(value.ndim), value.ndim))

    def make_slice(self, x, value):
        axes = self.random.sample(range(value.ndim), self.random.randint(1, min(value.ndim, 2)))
        steps = [self.random.choice([1, 1, 1, 2, 3, -1, -2]) for _ in axes]
        starts = [self.random.randrange(value.shape[axis]) for axis in axes]
        ends = [start + step * self.random.choice([1, 2, 7, 99]) for start, step in zip(starts, steps)]
        self.add("Slice", x, *map(self.given, (starts, ends, axes, steps)))

    def make_concat(self, x, value):
        axis, shape = self.axis(value), list(value.shape)
        shape[axis] = self.random.choice([0, 1, 3, 32])
        other = self.random.choice([x, self.given(self.array(shape, value.dtype), True)])
        self.add("Concat", *self.random.sample([x, other], 2), axis=axis)

    def make_split(self, x, value):
        self.add("Split", x, outputs=2, num_outputs=2, axis=self.axis(value))

    def make_repeat(self, x, value):
        if self.random.random() < 0.5:
            self.add("Tile", x, self.given([self.random.choice([1, 1, 2, 3]) for _ in value.shape]))
        else:
            self.add(
                "Expand", x, self.given([2] + [1 if size > 1 else self.random.choice([1, 9]) for size in value.shape])
            )

    def make_pad(self, x, value):
        pads = [self.random.randrange(min(size, 3)) * self.random.randrange(2) for size in value.shape * 2]
        fill = self.given(self.array([], value.dtype), True)
        self.add("Pad", x, self.given(pads), fill, mode=self.random.choice(["constant", "constant", "edge", "reflect"]))

    def make_gather(self, x, value):
        axis, shape = self.axis(value), list(value.shape)
        if self.random.random() < 0.6:
            self.add("Gather", x, self.indices(shape[axis], self.random.choice([[], [3], [2, 5], [40]])), axis=axis)
        else:
            size, shape[axis] = shape[axis], self.random.choice([1, 4])
            self.add("GatherElements", x, self.indices(size, shape), axis=axis)

    def make_scatter(self, x, value):
        updates = self.given(self.array([1, *value.shape[1:]], value.dtype), True)
        reduction = self.random.choice(["none", "add", "max"]) if value.dtype != bool else "none"
        self.add("ScatterND", x, self.indices(value.shape[0], [1, 1]), updates, reduction=reduction)

    def make_reduce(self, x, value):
        op = "Reduce" + self.random.choice(["Sum", "Max", "Min", "Mean", "L1"] + ["L2"] * (value.dtype.kind == "f"))
        axes = self.random.sample(range(value.ndim), self.random.randint(1, value.ndim))
        self.add(op, x, self.given(axes), keepdims=self.random.randrange(2))

    def make_running_sum(self, x, value):
        flags = {flag: self.random.randrange(2) for flag in ("exclusive", "reverse")}
        self.add("CumSum", x, self.given(self.axis(value)), **flags)

    def make_search(self, x, value):
        op, axis, flag = self.random.choice(["ArgMax", "ArgMin", "TopK"]), self.axis(value), self.random.randrange(2)
        if op == "TopK":
            self.add(op, x, self.given([self.random.randint(1, value.shape[axis])]), outputs=2, axis=axis, largest=flag)
        else:
            self.add(op, x, axis=axis, keepdims=self.random.randrange(2), select_last_index=flag)

    def make_product(self, x, value):
        batch = [self.random.choice([1, size]) for size in value.shape[:-2]] * self.random.randrange(2)
        other = self.array([*batch, value.shape[-1], self.random.choice(LENGTHS)], value.dtype)
        self.add("MatMul", x, self.given(other, True))
