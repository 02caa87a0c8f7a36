"""A seeded generator of ONNX graphs whose shapes are computed from named lengths.

A node is kept if ONNX Runtime can run it at one chosen size, so every model works somewhere.
"""

import random

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx_models import random_feed, run_in_runtime

END = 2**63 - 1
NAMES = "ABC"


class Generator:
    def __init__(self, onnxruntime, seed):
        self.onnxruntime, self.draw = onnxruntime, random.Random(seed)
        self.sizes = {name: self.draw.choice([1, 2, 3, 4, 4, 6]) for name in NAMES}
        self.nodes, self.weights, self.inputs, self.count = [], [], [], 0
        for place in range(3):
            dims = self.draw.choices([*NAMES, *NAMES, 1, 2, 4], k=self.draw.randint(1, 3))
            self.inputs.append(helper.make_tensor_value_info(f"x{place}", 1, dims))
        self.feed = random_feed(self.model(), self.sizes)
        self.shapes = {name: array.shape for name, array in self.feed.items()}

    def model(self, outputs=()):
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        body = helper.make_graph(self.nodes, "g", self.inputs, results, self.weights)
        return helper.make_model(body, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)

    def grown(self, steps):
        makers = [getattr(self, name) for name in dir(self) if name.startswith("make_")]
        for _ in range(steps):
            kept, x = (len(self.nodes), len(self.weights)), self.tensor()
            name = self.draw.choice(makers)(x, len(self.shapes[x]))
            try:
                (array,) = run_in_runtime(self.onnxruntime, self.model([name]), self.feed)
            except Exception as error:
                assert "ONNXRuntimeError" in str(error)
                array = None
            if array is None or not (0 < array.size < 2000 and 1 <= array.ndim <= 4):
                del self.nodes[kept[0] :], self.weights[kept[1] :]
            else:
                self.shapes[name] = array.shape
        return self.model(self.shapes)

    def node(self, op_type, *inputs, outputs=1, **attributes):
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        results = [self.name() for _ in range(outputs)]
        self.nodes.append(helper.make_node(op_type, names, results, **attributes))
        return self.draw.choice(results)

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def constant(self, data):
        array = np.asarray(data, np.float32 if isinstance(data, float) else None)
        self.weights.append(numpy_helper.from_array(array, self.name()))
        return self.weights[-1].name

    def tensor(self):
        return self.draw.choice([*self.shapes, *list(self.shapes)[-2:]])

    def axis(self, rank):
        return self.draw.randrange(-rank, rank)

    def length(self, depth=2):
        """An int64[1] that is computed from shapes, or now and then from data."""
        draw, x = self.draw, self.tensor()
        kind = draw.random() if depth else draw.random() * 0.55
        if kind < 0.17:
            return self.constant([draw.randint(-2, 4)])
        if kind < 0.2:
            return self.node("Shape", self.node("NonZero", self.node("Relu", x)), start=1)
        if kind < 0.55:
            return self.node("Gather", self.node("Shape", x), [self.axis(len(self.shapes[x]))])
        if kind < 0.58:
            return self.node("ReduceProd", self.node("Shape", x))
        if kind < 0.61:
            largest = self.node("ReduceMax", self.node("Reshape", self.node("Tanh", x), [-1]))
            return self.node("Cast", self.node("Mul", largest, 3.0), to=7)
        a = self.length(depth - 1)
        if kind < 0.7:
            factor = draw.choice([0.5, 1.5, 2.0, 3.0, 0.3, -0.25])
            scaled = self.node(draw.choice(["Mul", "Div"]), self.node("Cast", a, to=1), factor)
            return self.node("Cast", self.node(draw.choice(["Floor", "Ceil", "Neg"]), scaled), to=7)
        if kind < 0.78:
            return self.node(draw.choice(["Div", "Mod"]), a, [draw.choice([2, 3, -2])])
        b = self.length(depth - 1)
        if kind < 0.84:
            test = self.node(draw.choice(["Equal", "Less", "Greater"]), a, b)
            return self.node("Where", test, self.length(0), b)
        return self.node(draw.choice(["Add", "Sub", "Sub", "Mul", "Min", "Max"]), a, b)

    def listed(self, count, *numbers):
        parts = [self.draw.choice([None, *numbers]) for _ in range(count)]
        return self.node("Concat", *(self.length(1) if n is None else [n] for n in parts), axis=0)

    def make_broadcast(self, x, rank):
        return self.node(self.draw.choice(["Add", "Sub"]), x, self.tensor())

    def make_reshape(self, x, rank):
        parts = [self.listed(self.draw.randint(1, 2), None, 0, 2, 1), [-1]]
        self.draw.shuffle(parts)
        shape = self.node("Concat", *parts, axis=0)
        return self.node("Reshape", x, shape, allowzero=int(self.draw.random() < 0.3))

    def make_reshape_like(self, x, rank):
        return self.node("Reshape", self.node("Flatten", x), self.node("Shape", self.tensor()))

    def make_slice(self, x, rank):
        ends = self.listed(1, None, END, -END, -1), self.listed(1, None, END, -END, -1)
        step = self.draw.choice([1, 1, 2, 3, -1, -2])
        return self.node("Slice", x, *ends, [self.axis(rank)], [step])

    def make_concat(self, x, rank):
        """With itself, or on the only axis: the runtime joins some misfits into unset memory."""
        if self.draw.random() < 0.5:
            return self.node("Concat", x, x, axis=self.axis(rank))
        parts = [self.node("Reshape", each, [-1]) for each in (x, self.tensor())]
        return self.node("Concat", *parts, axis=0)

    def make_pad(self, x, rank):
        mode = self.draw.choice(["constant", "constant", "edge", "reflect", "wrap"])
        return self.node("Pad", x, self.listed(2, 0, 1), "", [self.axis(rank)], mode=mode)

    def make_expand(self, x, rank):
        return self.node("Expand", x, self.listed(self.draw.randint(1, 3), 1))

    def make_tile(self, x, rank):
        return self.node("Tile", x, self.listed(rank, 1, 1, 2))

    def make_range(self, x, rank):
        start, limit = (self.node("Squeeze", self.length(), [0]) for _ in "ab")
        found = self.node("Range", start, limit, self.draw.choice([1, 1, 2, -1, -3]))
        return self.node("Cast", found, to=1)

    def make_lookup(self, x, rank):
        start, limit = (self.node("Squeeze", self.length(1), [0]) for _ in "ab")
        places = self.node("Range", start, limit, self.draw.choice([1, 2, -1]))
        return self.node(
            "Gather", x, self.node("Sub", places, self.length(0)), axis=self.axis(rank)
        )

    def make_fill(self, x, rank):
        return self.node("ConstantOfShape", self.listed(2, None, 2))

    def make_split(self, x, rank):
        count = self.draw.randint(2, 3)
        if self.draw.random() < 0.6:
            return self.node("Split", x, outputs=count, num_outputs=count, axis=self.axis(rank))
        return self.node("Split", x, self.listed(2, 1), outputs=2, axis=self.axis(rank))

    def make_gather(self, x, rank):
        return self.node("Gather", x, self.listed(2, 0, -1), axis=self.axis(rank))

    def make_axes(self, x, rank):
        return self.node(self.draw.choice(["Squeeze", "Unsqueeze"]), x, [self.axis(rank)])

    def make_transpose(self, x, rank):
        return self.node("Transpose", x, perm=self.draw.sample(range(rank), rank))

    def make_product(self, x, rank):
        return self.node("MatMul", x, self.node("Transpose", self.draw.choice([x, self.tensor()])))

    def make_reduction(self, x, rank):
        return self.node("ReduceSum", x, [self.axis(rank)], keepdims=self.draw.randint(0, 1))

    def make_non_zero(self, x, rank):
        return self.node("Cast", self.node("NonZero", self.node("Floor", x)), to=1)
