"""From an ONNX model to a graph.

Inference starts from the shapes of the inputs alone. The shapes that a file stores for other values
are kept to be compared with the inferred ones, and to bridge unknown operators.
"""

import copy
import functools
import math
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx
from onnx import checker, defs, helper, numpy_helper

from opkit.core import dtypes
from opkit.core.creation import from_numpy, tensor
from opkit.core.dims import Dim, symbol, total
from opkit.core.dtypes import Array, DType
from opkit.core.errors import (
    ArgumentError,
    GraphError,
    OpkitError,
    UndecidedError,
    UnsupportedError,
    did_you_mean,
)
from opkit.core.tensor import Tensor
from opkit.graph.ir.graph import Declared, Fixed, Graph, Signature, identifier, unused_name
from opkit.graph.ir.nodes import ONNX, Constant, Node, Value
from opkit.graph.ir.sequences import SequenceShape
from opkit.graph.ir.shapes import TensorShape
from opkit.graph.onnx.external_data import DataFiles
from opkit.graph.onnx.functions import (
    MAX_CALLS,
    MAX_DEPTH,
    CallCounts,
    FunctionKey,
    bound_body,
    key_of,
    serialized_type,
    standard_call,
    standard_function,
)
from opkit.graph.onnx.narrow_types import NARROW, can_take, held_in, result_code
from opkit.graph.onnx.schemas import has_body, has_varying_body, schema_of, standard_form
from opkit.graph.onnx.table import FUNCTIONS, NEWEST_OPSET, CustomOp, LocalFunction, OnnxOp
from opkit.graph.onnx.topological_sort import (
    captured_names,
    free_names,
    node_name,
    topological_order,
)

Dims: TypeAlias = Sequence[int | str | None]  # None for a length that has no name
InputShapes: TypeAlias = Mapping[str, Sequence[int | str]]

_DTYPES = {int(helper.np_dtype_to_tensor_dtype(dtype)): dtype for dtype in dtypes.REAL}
_HELD = _DTYPES | {code: held_in(dtype) for code, dtype in NARROW.items()}
_NEWEST_OPSETS = {domain: last for domain, (_, last) in defs.C.schema_version_map().items()}
_NEWEST_OPSETS[""] = min(_NEWEST_OPSETS[""], NEWEST_OPSET)
_DEFAULTS_SINCE = 4  # the IR version. Before it, every weight had to be listed as an input
_SCOPES = "pkg.torch.onnx.name_scopes"
_MAX_SHARED = 16  # elements of a constant
_CONSTANT_ATTRIBUTES = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


class Importer:
    """Reads one model. `path` is its file, beside which its external weights lie.

    `weights` has the bytes that were taken out of its initializers, by their places.
    """

    def __init__(
        self, model: onnx.ModelProto, path: Path | None, weights: Mapping[int, Array] | None = None
    ) -> None:
        self.model, self.weights = model, weights or {}
        self.files = None if path is None else DataFiles(path)
        self.opsets: dict[str, int] = {}
        self._use_opsets(model.opset_import)
        self.functions = {key_of(f.domain, f.name, f.overload): f for f in model.functions}
        self.calls = CallCounts(self.functions)
        self.callers: tuple[FunctionKey, ...] = ()  # the functions being read
        self.constants: dict[tuple[object, ...], Constant] = {}
        self.bodies: dict[bytes, Graph] = {}  # calls with the same attributes share one
        self.symbols: dict[str, str] = {}  # from the model's name for a length to ours
        self.sums: dict[str, Dim] = {}  # the names that stand for a sum of others
        self.narrow: dict[str, DType] = {}  # of the graph being read: its values of 4 or 2 bits

    def _use_opsets(self, entries: Iterable[onnx.OperatorSetIdProto]) -> None:
        self.opsets = self.opsets | {_domain(entry.domain): entry.version for entry in entries}
        _check_versions(self.model.ir_version, self.opsets)
        self.context = checker.C.CheckerContext()
        self.context.ir_version = self.model.ir_version or onnx.IR_VERSION
        self.context.opset_imports = self.opsets

    def graph(self, input_shapes: InputShapes) -> Graph:
        """The main graph, with `input_shapes` in place of the declared ones."""
        proto = self.model.graph
        inputs = [info.name for info in _true_inputs(proto, input_shapes)]
        for name in input_shapes:
            if name not in inputs:
                hint = did_you_mean(name, inputs)
                raise ArgumentError(f"the model has no input {name!r}; it has {inputs}.{hint}")
        graph = self._graph(proto, input_shapes, None)
        graph._signature = replace(
            self._signature(graph, input_shapes),
            narrow=graph._signature.narrow,
            modules=_modules(proto),
        )
        return graph

    def _signature(self, graph: Graph, shapes: InputShapes) -> Signature:
        """An initializer that is listed as an input is that input's default."""
        proto = self.model.graph
        weights = {each.name for each in proto.initializer if each.data_type in _DTYPES}
        listed = [info for info in proto.input if info.name in weights and info.name not in shapes]
        declared = self._declared(graph, shapes)
        if self.model.ir_version in range(1, _DEFAULTS_SINCE):
            why = (
                f"it is an initializer, and before IR version {_DEFAULTS_SINCE} those are "
                "constants, as in ONNX Runtime.\n"
                "To make it an input, name it in from_onnx's input_shapes."
            )
            return Signature(fixed={info.name: Fixed(why) for info in listed}, declared=declared)
        defaults = {}
        for info in listed:
            dims, default = _declared_dims(info), graph[info.name].node.attributes["value"]
            defaults[info.name] = TensorShape(dims and self._renamed(dims), default.shape.dtype)
        return Signature(defaults=defaults, declared=declared)

    def _declared(self, graph: Graph, shapes: InputShapes) -> dict[str, Declared]:
        """The stored types of the outputs and inner values, where they hold at `shapes`."""
        proto, are_stale = self.model.graph, False
        meanings: dict[int | str | None, int | str | None] = {}
        for info in (i for i in proto.input if i.name in shapes and i.type.HasField("tensor_type")):
            before, now = _declared_dims(info), graph[info.name].node.attributes["shape"].dims
            are_stale |= before is None or now is None or len(before) != len(now)
            for old, new in zip(before or (), now or (), strict=False):
                length = new if isinstance(new, int) else str(new)
                are_stale |= isinstance(old, int) and old != length
                meanings |= {old: length} if isinstance(old, str) else {}
        declared = {}
        for info in (*proto.value_info, *proto.output):
            dims = None if are_stale else _declared_dims(info)
            own = zip(dims or (), self._renamed(dims or []), strict=True)
            lengths = tuple(meanings.get(theirs, ours) for theirs, ours in own)
            said = Declared(
                _DTYPES.get(info.type.tensor_type.elem_type), None if dims is None else lengths
            )
            if said != Declared(None, None):
                declared[info.name] = said
        return declared

    def _renamed(self, dims: Dims) -> list[int | str | None]:
        """Replace the model's names for the inputs' lengths with ours, and leave other names."""
        return [self.symbols.get(dim, dim) if isinstance(dim, str) else dim for dim in dims]

    def _graph(
        self, proto: onnx.GraphProto, shapes: InputShapes, captured: Sequence[str] | None
    ) -> Graph:
        _check_names(proto)
        graph, outer = Graph(), self.narrow
        self.narrow = {name: outer[name] for name in captured or () if name in outer}
        self._add_inputs(graph, _true_inputs(proto, shapes), shapes, captured is not None)
        for name in captured or ():
            graph.pull(name, None, None).attributes["captured"] = True
        weights = self.weights if captured is None else {}  # a subgraph's were left in place
        for place, initializer in enumerate(proto.initializer):
            if initializer.name not in shapes:
                self._add_initializer(graph, initializer, weights.get(place))
        for sparse in proto.sparse_initializer:
            graph.add(ONNX, "a sparse tensor", outputs=[sparse.values.name])
        taken = {*graph.values, *(name for node in proto.node for name in node.output)}
        for node in topological_order(proto, set(graph.values)):
            try:
                self._add_node(graph, node, taken)
            except OpkitError as error:
                raise error.within(f"node {node_name(node)!r} ({node.op_type})") from None
        for output in proto.output:
            if output.name not in graph.values:
                raise GraphError(f"nothing makes the output {output.name!r}.")
            graph.push(output.name, self._output(graph, output.name, taken))
        declared = {info.name: Declared(_dtype_in(info.type), None) for info in proto.output}
        graph._signature, self.narrow = Signature(declared=declared, narrow=self.narrow), outer
        return graph

    def _output(self, graph: Graph, name: str, taken: set[str]) -> Node | Value:
        """The caller would take a narrow value's bytes for what they are not."""
        if name not in self.narrow:
            return graph[name]
        kind = f"an output of type {self.narrow[name]}"
        return graph.add(ONNX, kind, [graph[name]], outputs=[_new_name(taken)], name=name)

    def _add_inputs(
        self, graph: Graph, infos: list[onnx.ValueInfoProto], shapes: InputShapes, is_inner: bool
    ) -> None:
        declared = {info.name: shapes.get(info.name, _declared_dims(info)) for info in infos}
        labels = [dim for dims in declared.values() for dim in dims or () if isinstance(dim, str)]
        # Names that are identifiers already come first, so that they stay as they are.
        for label in sorted(labels, key=lambda label: identifier(label) != label):
            if label not in self.symbols:
                self.symbols[label] = unused_name(identifier(label), self.symbols.values())
        plain = {label: self.symbols[label] for label in labels if "+" not in label}
        for label in (label for label in labels if "+" in label):
            if (length := _sum_of_names(label, plain)) is not None:
                self.sums[label] = length
        for info in infos:
            dtype, dims = _DTYPES.get(info.type.tensor_type.elem_type), declared[info.name]
            code, element = info.type.tensor_type.elem_type, info.type.sequence_type.elem_type
            if code in NARROW and not is_inner:
                dtype, self.narrow[info.name] = _HELD[code], NARROW[code]
            if _dtype_in(element) is not None and not is_inner:
                self._add_sequence_input(graph, info.name, element, shapes.get(info.name))
            elif dtype is None and is_inner:  # a subgraph takes its dtypes from its caller
                graph.pull(info.name, None, dims and self._named(info.name, dims))
            elif dtype is None:
                graph.add(ONNX, f"an input of type {_type_name(info.type)}", outputs=[info.name])
            else:
                graph.pull(info.name, dtype, dims and self._named(info.name, dims))

    def _add_sequence_input(
        self, graph: Graph, name: str, element: onnx.TypeProto, dims: Dims | None
    ) -> None:
        """`dims` are those of each tensor. One that is no number may differ between them."""
        dims = _declared_dims(onnx.ValueInfoProto(type=element)) if dims is None else dims
        common = None if dims is None else tuple(n if isinstance(n, int) else None for n in dims)
        (length,) = self._named(name, [None])
        shape = SequenceShape(length, _dtype_in(element), common)
        graph.pull(name, None, None).attributes["shape"] = shape

    def _named(self, input_name: str, dims: Dims) -> list[Dim | str]:
        """An input's lengths, with a new name for each that has none."""
        named: list[Dim | str] = []
        for axis, dim in enumerate(dims):
            if dim is None:
                dim = unused_name(identifier(f"{input_name}_{axis}"), self.symbols.values())
                self.symbols[dim] = dim
            named.append(self.sums.get(dim, self.symbols[dim]) if isinstance(dim, str) else dim)
        return named

    def _add_initializer(self, graph: Graph, proto: onnx.TensorProto, data: Array | None) -> None:
        """Bytes that are just its elements become its memory. Any others go back into it."""
        dtype, dims = _DTYPES.get(proto.data_type), list(proto.dims)
        is_plain = proto.data_location != proto.EXTERNAL and min(dims, default=0) > 0
        if data is None:
            self._add_constant(graph, proto, proto.name)
        elif dtype is not None and is_plain and math.prod(dims) * dtype.itemsize == len(data):
            elements = data.view(dtype)
            constant = Constant(
                TensorShape(dims, dtype), lambda: from_numpy(elements.reshape(dims))
            )
            graph.constant(constant, proto.name)
        else:
            proto.raw_data = data.tobytes()
            self._add_constant(graph, proto, proto.name)

    def _add_constant(self, graph: Graph, proto: onnx.TensorProto, name: str) -> None:
        if proto.data_type in NARROW:
            self.narrow[name] = NARROW[proto.data_type]
        if proto.data_type in _HELD:
            graph.constant(self._constant(proto), name)
        else:
            graph.add(ONNX, f"a constant of type {_dtype_name(proto.data_type)}", outputs=[name])

    def _constant(self, proto: onnx.TensorProto) -> Constant:
        """Exporters repeat a few small constants thousands of times, so equal ones are shared."""
        if math.prod(proto.dims) > _MAX_SHARED or proto.external_data or not proto.raw_data:
            return self._new_constant(proto)
        if (key := (proto.data_type, proto.raw_data, *proto.dims)) not in self.constants:
            self.constants[key] = self._new_constant(proto)
        return self.constants[key]

    def _new_constant(self, proto: onnx.TensorProto) -> Constant:
        dtype, is_external = _HELD[proto.data_type], proto.data_location == proto.EXTERNAL
        shape = TensorShape(list(proto.dims), dtype)
        if is_external and self.files is not None:
            file = self.files.of(proto)
            return Constant(shape, lambda: file.tensor(proto, dtype), file.check)

        def load() -> Tensor:
            if is_external:
                raise GraphError("its data is in a file; give from_onnx the model's path.")
            try:
                return tensor(numpy_helper.to_array(proto).astype(dtype, copy=False))
            except ValueError as error:
                raise GraphError(f"its data cannot be read: {error}") from None

        return Constant(shape, load)

    def _add_node(self, graph: Graph, node: onnx.NodeProto, taken: set[str]) -> None:
        domain = _domain(node.domain)
        name, opset = ".".join(filter(None, (domain, node.op_type))), self.opsets.get(domain, 0)
        op: OnnxOp | CustomOp = OnnxOp(name, opset)
        narrow = [self.narrow.get(each) for each in node.input]
        if not defs.has(name, opset):
            omitted = tuple(i for i, each in enumerate(node.output) if not each)
            is_narrow = any(each is not None for each in narrow)
            op = CustomOp(name, opset, omitted, tuple(narrow) if is_narrow else ())
        is_known = isinstance(op, OnnxOp) and (name in FUNCTIONS or has_body(op))
        if (standard := standard_form(op)) is not None:
            self._check(node, standard)
        # The checker refuses a deprecated function, such as GroupNormalization 18. Runtimes do not.
        if (is_known and not (has_body(op) and schema_of(op).deprecated)) or op.name == "Constant":
            self._check(node)
        if op.name == "Constant" and self._add_constant_node(graph, node):
            return
        outputs = list(node.output)
        while len(outputs) > 1 and not outputs[-1]:
            outputs.pop()
        outputs = [name or _new_name(taken) for name in outputs or [""]]
        arguments = [graph[name] if name else None for name in node.input]
        arguments += [graph[name] for name in captured_names(node)]
        key = domain, node.op_type, node.overload
        if (is_known or key in self.functions) and not can_take(name, narrow):
            what = f"{name} on {next(each for each in narrow if each is not None)}"
            graph.add(ONNX, what, arguments, outputs=outputs, name=node.name)
            return
        if not is_known and key in self.functions:
            called = self._local_function(key, op.name, node)
            graph.add(ONNX, called, arguments, outputs=outputs, name=node.name)
            return
        attributes = {attribute.name: self._attribute(attribute) for attribute in node.attribute}
        if code := result_code(name, narrow, attributes):
            self.narrow[outputs[0]] = NARROW[code]
            attributes |= {"output_dtype": code} if name == "QuantizeLinear" else {}
        lacking = [a.t.data_type for a in node.attribute if a.t.data_type not in (0, *_DTYPES)]
        kind = f"an attribute of type {_dtype_name(lacking[0])}" if lacking else op
        graph.add(ONNX, kind, arguments, attributes=attributes, outputs=outputs, name=node.name)

    def _local_function(
        self, key: FunctionKey, name: str, call: onnx.NodeProto
    ) -> LocalFunction | str:
        """The node's operator, or else a description of why opkit cannot represent the call."""
        if key in self.callers:
            raise GraphError(f"the function {name} calls itself, which ONNX does not allow.")
        if len(self.callers) >= MAX_DEPTH:
            return f"functions that are nested more than {MAX_DEPTH} deep"
        if not self.callers and self.calls.is_too_many(key):
            return f"a call of {name}, which expands into more than {MAX_CALLS:,} calls"
        if captured_names(call):
            return f"a call of {name} with a graph that reads values around it"
        alike = onnx.NodeProto(op_type=repr(key), attribute=call.attribute)
        alike.input.extend(name and "x" for name in call.input)
        alike.output.extend(name and "y" for name in call.output)
        if (signature := alike.SerializeToString()) not in self.bodies:
            inner, function = copy.copy(self), self.functions[key]
            inner.callers, inner.narrow = (*self.callers, key), {}
            self.bodies[signature] = inner.body(function, call, function.attribute_proto)
        return LocalFunction(name, self.bodies[signature])

    def body(
        self,
        function: onnx.FunctionProto,
        call: onnx.NodeProto,
        defaults: Iterable[onnx.AttributeProto],
    ) -> Graph:
        """The function's body for `call`. This importer uses the function's opsets from here on."""
        self._use_opsets(function.opset_import)
        proto, inputs = bound_body(function, call, defaults)
        return self._graph(proto, {}, inputs)

    def _add_constant_node(self, graph: Graph, node: onnx.NodeProto) -> bool:
        """Add a Constant node as a constant. False for the sparse and string attributes."""
        for attribute in node.attribute:
            if attribute.name == "value":
                self._add_constant(graph, attribute.t, node.output[0])
                return True
            if dtype := _CONSTANT_ATTRIBUTES.get(attribute.name):
                graph.constant(np.array(self._attribute(attribute), dtype), node.output[0])
                return True
        return False

    def _check(self, node: onnx.NodeProto, standard: OnnxOp | None = None) -> None:
        """Have ONNX check the inputs' count and the attributes, so that `ops/` need not."""
        if any(attribute.t.data_location == attribute.t.EXTERNAL for attribute in node.attribute):
            return  # the checker would look for the file in the working directory
        if node.domain or any(attribute.HasField("g") for attribute in node.attribute):
            node = copy.deepcopy(node)
            node.ClearField("domain")  # the checker does not know the default one by its long name
            for attribute in (each for each in node.attribute if each.HasField("g")):
                attribute.g.CopyFrom(onnx.GraphProto(name="g"))  # its nodes are checked when read
        context = self.context
        if standard is not None:
            node, context = copy.deepcopy(node), checker.C.CheckerContext()
            node.op_type, context.opset_imports = standard.name, {"": standard.opset}
            context.ir_version = self.context.ir_version
            del node.output[1:]
        try:
            checker.check_node(node, context)
        except checker.ValidationError as error:
            raise GraphError(str(error).partition("\n")[0]) from None

    def _attribute(self, attribute: onnx.AttributeProto) -> object:
        try:
            value = helper.get_attribute_value(attribute)
        except ValueError:
            raise GraphError(f"attribute {attribute.name!r} has no value of its own.") from None
        if isinstance(value, onnx.GraphProto):
            return self._graph(value, {}, free_names(value))
        if isinstance(value, onnx.TensorProto) and value.data_type in _DTYPES:
            return self._constant(value)
        if attribute.type == attribute.STRINGS:
            return [text.decode(errors="replace") for text in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value


def standard_body(
    op: OnnxOp | CustomOp,
    attributes: Mapping[str, object],
    inputs: Sequence[Tensor | None],
    outputs: int,
) -> Graph:
    """The body by which ONNX defines an operator. It may depend on the inputs' types and shapes."""
    hashable = tuple((k, tuple(v) if isinstance(v, list) else v) for k, v in attributes.items())
    types = tuple(map(serialized_type, inputs)) if has_varying_body(op) else ()
    given = tuple(tensor is not None for tensor in inputs)
    if (graph := _standard_body(op, hashable, given, types, outputs)) is not None:
        return graph
    if all(isinstance(n, int) for each in inputs if each is not None for n in each.shape):
        raise GraphError("ONNX has no body for it with these attributes and inputs.")
    raise UndecidedError("ONNX has no body for it while its inputs' lengths are names.")


@functools.lru_cache(maxsize=256)
def _standard_body(
    op: OnnxOp | CustomOp,
    attributes: tuple[tuple[str, object], ...],
    given: tuple[bool, ...],
    types: tuple[bytes, ...],
    outputs: int,
) -> Graph | None:
    schema = schema_of(op)
    call = standard_call(schema, dict(attributes), given, outputs)
    function, opset = standard_function(schema, op.opset, call, types)
    if not function.node:
        return None
    defaults = [each.default_value for each in schema.attributes.values()]
    model = onnx.ModelProto(opset_import=[helper.make_opsetid("", opset)])
    return Importer(model, None).body(function, call, [each for each in defaults if each.name])


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _check_names(graph: onnx.GraphProto) -> None:
    """protobuf hands over a string that is not UTF-8 as bytes."""
    found = [item.name for item in (*graph.input, *graph.output, *graph.initializer)]
    found += [dim.dim_param for info in graph.input for dim in info.type.tensor_type.shape.dim]
    for node in graph.node:
        found += [node.name, node.op_type, node.domain, *node.input, *node.output]
        found += [attribute.name for attribute in node.attribute]
    if damaged := [name for name in found if not isinstance(name, str)]:
        raise GraphError(f"the model is damaged: the name {damaged[0]!r} is not UTF-8.")


def _true_inputs(graph: onnx.GraphProto, shapes: Container[str]) -> list[onnx.ValueInfoProto]:
    """The inputs that have no initializer, and those that the caller gave shapes for."""
    weights = {initializer.name for initializer in graph.initializer}
    return [info for info in graph.input if info.name not in weights or info.name in shapes]


def is_length_name(label: object) -> bool:
    """Exporters write "None", "?" and the like for any length, and do not mean them to be equal."""
    return isinstance(label, str) and label.strip(" ?*_-").lower() not in ("", "1", "none", "null")


def _modules(graph: onnx.GraphProto) -> dict[str, str]:
    """PyTorch's newer exporter lists the modules around each node, and then the node itself."""
    found = {}
    for node in graph.node:
        for entry in (each for each in node.metadata_props if each.key == _SCOPES):
            scopes = re.findall("'([^']*)'", entry.value) if isinstance(entry.value, str) else []
            if scopes[1:]:
                found[node_name(node)] = scopes[-2]
    return found


def _sum_of_names(label: str, names: Mapping[str, str]) -> Dim | None:
    """What a label such as "past + seq" stands for, if it adds up lengths that have these names.

    "past + 1" stays a name of its own: exporters write it for a length that is really past + seq.
    """
    terms = [re.fullmatch(r"(?:(\d{1,9})\s*\*)?(.*)", part.strip()) for part in label.split("+")]
    pairs = [(int(term[1] or 1), term[2].strip()) for term in terms if term]
    numbers = [n * int(word) for n, word in pairs if word.isdecimal() and len(word) < 10]
    named = [(n, word) for n, word in pairs if word in names]
    if len(numbers) + len(named) < len(terms) or len({word for _, word in named}) < 2:
        return None
    return total([*numbers, *(n * symbol(names[word]) for n, word in named)])


def _check_versions(ir_version: int, opsets: Mapping[str, int]) -> None:
    """Refuse versions newer than the known ones, since they may give anything a new meaning."""
    if ir_version > onnx.IR_VERSION:
        raise UnsupportedError(
            f"the model has IR version {ir_version}, but the newest known is {onnx.IR_VERSION}."
        )
    for domain, version in opsets.items():
        if version > (newest := _NEWEST_OPSETS.get(domain, version)):
            raise UnsupportedError(
                f"the model uses opset {version} of {domain or 'ai.onnx'}, but the newest known is "
                f"{newest}.\nExport it for an older opset."
            )


def _declared_dims(info: onnx.ValueInfoProto) -> list[int | str | None] | None:
    if not info.type.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else (dim.dim_param if is_length_name(dim.dim_param) else None)
        for dim in info.type.tensor_type.shape.dim
    ]


def _dtype_in(kind: onnx.TypeProto) -> DType | None:
    return _DTYPES.get(kind.tensor_type.elem_type)


def _dtype_name(code: int) -> str:
    kinds = onnx.TensorProto.DataType
    return str(kinds.Name(code)).lower() if code in kinds.values() else str(code)


def _type_name(kind: onnx.TypeProto) -> str:
    which = str(kind.WhichOneof("value")).removesuffix("_type")
    return _dtype_name(kind.tensor_type.elem_type) if which == "tensor" else which


def _new_name(taken: set[str]) -> str:
    """A name for an optional output that the model leaves out before one that it keeps."""
    name = unused_name("unused", taken, len(taken))
    taken.add(name)
    return name
