"""The inference framework, with rules of the tests' own."""

import random

import pytest

import opkit as ok
from opkit import graph

aten = ok.ops.aten


class Recorder:
    def __init__(self, answer=lambda node: graph.TensorShape((4,)), dialects=None):
        self.answer, self.dialects, self.nodes = answer, dialects, []

    def recognize(self, dialect):
        return self.dialects is None or dialect in self.dialects

    def infer(self, node):
        self.nodes.append(node)
        return self.answer(node)


@pytest.fixture
def g():
    return graph.Graph()


def test_a_shape_is_attached_only_when_the_rule_gives_one(g):
    pull = g.pull("x", "float32", (1, 2))
    push = g.push("y", pull)
    assert not graph.shape_known(pull)
    rule = Recorder(lambda node: graph.TensorShape((4,)) if node is pull else None)
    assert graph.apply(rule).to(g) is True
    assert rule.nodes == [pull, push]
    assert graph.shape_known(pull) and not graph.shape_known(push)
    assert (graph.shape_get(pull).domain, graph.shape_get(pull).dims) == ("tensor", (4,))
    with pytest.raises(ok.GraphError, match=r"node 'y' \(Push\) has no shape"):
        graph.shape_get(push)


def test_the_last_output_goes_first_and_dead_nodes_never(g):
    a, b = g.pull("a", "float32", ()), g.pull("b", "float32", ())
    g.call(aten.exp, a)
    both = g.call(aten.add, b, a)
    first, last = g.push("first", a), g.push("last", both)
    rule = Recorder()
    graph.apply(rule).to(g)
    assert rule.nodes == [b, a, both, last, first]


def test_a_second_pass_adds_nothing_until_a_shape_is_erased(g):
    push = g.push("y", g.pull("x", "float32", ()))
    rule = Recorder()
    assert [graph.apply(rule).to(g) for _ in range(2)] == [True, False]
    graph.shape_erase(push)
    assert graph.apply(rule).to(g)
    assert len(rule.nodes) == 3


def test_a_node_is_skipped_if_its_dialect_is_foreign_or_an_input_has_no_shape(g):
    pull = g.pull("x", "float32", ())
    g.push("y", g.call(aten.exp, pull))
    rule = Recorder(dialects={"canonical"})
    graph.apply(rule).to(g)
    assert rule.nodes == [pull]


def test_random_graphs_are_visited_once_with_inputs_before_users():
    draw = random.Random(0)
    for _ in range(50):
        g = graph.Graph()
        nodes = [g.pull("x", "float32", ())]
        for _ in range(30):
            nodes.append(g.add("mine", "Op", draw.choices(nodes, k=draw.randint(0, 3))))
        for place in range(3):
            g.push(f"y{place}", draw.choice(nodes))
        rule = Recorder()
        graph.apply(rule).to(g)
        places = {node: place for place, node in enumerate(rule.nodes)}
        assert len(places) == len(rule.nodes) and set(g.pushes) <= places.keys()
        assert all(places[v.node] < places[node] for node in places for v in node.inputs)


def test_several_outputs_take_a_tuple(g):
    values, indices = g.call(aten.max_pool2d_with_indices, g.pull("x", "float32", (1, 4, 4)), 2)
    g.push("y", indices)
    pair = graph.TensorShape((1,)), graph.TensorShape((2,))
    graph.apply(Recorder(lambda node: pair if len(node.outputs) == 2 else pair[0])).to(g)
    assert (graph.shape_get(values), graph.shape_get(indices)) == pair
    with pytest.raises(ok.ArgumentError, match="has 2 outputs"):
        graph.shape_get(values.node)


@pytest.mark.parametrize("answer", [True, (4,), [graph.TensorShape(())] * 2, "shape"])
def test_a_wrong_answer_is_refused_and_attaches_nothing(g, answer):
    pull = g.pull("x", "float32", ())
    g.push("y", pull)
    with pytest.raises(ok.ArgumentError, match=r"node 'x'.*graph\.TensorShape"):
        graph.apply(Recorder(lambda node: answer)).to(g)
    assert not graph.shape_known(pull)


def test_one_rule_for_each_dialect(g):
    def repeat(node):
        source = graph.shape_get(node.inputs[0])
        return graph.TensorShape((source.dims[0] * node.attributes["times"],), source.dtype)

    mine = g.add("mine", "Repeat", [g.pull("x", "int32", ("n",))], attributes={"times": 3})
    push = g.push("y", g.call(aten.exp, mine))
    assert graph.infer(g).unknowns == [
        ("Repeat", "no rule recognizes the dialect 'mine' of Repeat.")
    ]
    rule = graph.builtin_rule().bind("mine", Recorder(repeat, {"mine"}))
    assert not rule.recognize("other")
    assert graph.apply(rule).to(g)
    assert repr(graph.shape_get(push)) == "float32[3*n]"
    assert not graph.infer(g, rule).unknowns


def test_binding_is_checked():
    rule = graph.MultiDialectRule().bind("a", Recorder())
    with pytest.raises(ok.RegistrationError, match="has a rule already"):
        rule.bind("a", Recorder())
    with pytest.raises(ok.RegistrationError, match="does not recognize 'b'"):
        rule.bind("b", Recorder(dialects={"a"}))
    for wrong in (Recorder, len):
        with pytest.raises(ok.ArgumentError, match="a rule"):
            graph.apply(wrong)


def test_a_chain_far_deeper_than_pythons_stack(g):
    node = g.pull("x", "int64", (2,))
    for _ in range(5001):
        node = g.call(aten.neg.default, node)
    push = g.push("y", node)
    assert graph.apply(graph.builtin_rule()).to(g)
    assert graph.shape_get(push).dims == (2,)
    assert graph.run(g, {"x": [1, 2]})[0].tolist() == [-1, -2]
    assert repr(g).endswith("more nodes")
