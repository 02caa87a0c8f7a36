"""Joining a large graph's nodes into a few groups, by the modules that they come from.

All modules start closed, each as one group. They are opened from the outside in, for as long as
the groups fit into the picture.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from opkit.graph.ir.modules import enclosing
from opkit.graph.ir.nodes import PULL, PUSH, Node, is_a


class Level(NamedTuple):
    """What can be opened: a module, the nodes directly in one, or the inputs or outputs."""

    kind: str  # "module", "own", "inputs" or "outputs"
    path: str = ""


@dataclass(eq=False)
class Group:
    level: Level | None  # None for a node by itself
    nodes: list[Node] = field(default_factory=list)
    above: set["Group"] = field(default_factory=set)  # all that it depends on


def grouped(paths: Mapping[Node, str], most: int, inside: str) -> list[Group]:
    """At most `most` groups, each after its inputs. If none fit, the last nodes are left out.

    `paths` has each node's module. The module `inside` and those around it are open.
    """
    levels = {node: _levels(node, path) for node, path in paths.items()}
    opened = {Level("module", path) for path in enclosing(inside)}
    groups, tried = _groups(levels, opened, most), set[Level]()
    while closed := [group for group in groups if group.level and group.level not in tried]:
        group = min(closed, key=lambda group: _urgency(group, groups))
        assert group.level is not None
        tried.add(group.level)
        # One of several numbered layers is not opened, as the others would look different.
        if not _has_siblings(group.level, groups):
            trial = _groups(levels, opened | {group.level}, most)
            if sum(len(each.nodes) for each in trial) == len(paths):
                groups, opened = trial, opened | {group.level}
        if len(tried) > 8 * most:
            break
    return sorted(groups, key=lambda group: len(group.above))


def _levels(node: Node, path: str) -> list[Level]:
    if is_a(node, PULL, PUSH):
        return [Level("inputs" if node.op == PULL else "outputs")]
    return [*(Level("module", each) for each in enclosing(path)), Level("own", path)]


def _urgency(group: Group, groups: Sequence[Group]) -> tuple[bool, bool, int]:
    """First the inputs, the outputs, and a module with most of the nodes. Single nodes are last."""
    assert group.level is not None
    holds_most = 2 * len(group.nodes) > sum(len(each.nodes) for each in groups)
    is_own = group.level.kind == "own"
    return is_own, group.level.kind == "module" and not holds_most, -len(group.nodes)


def _has_siblings(level: Level, groups: Sequence[Group]) -> bool:
    series, _, number = level.path.rpartition(".")
    others = (g.level for g in groups if g.level and g.level.path != level.path)
    return number.isdecimal() and any(o.path.rpartition(".")[0] == series for o in others)


def _groups(levels: dict[Node, list[Level]], opened: set[Level], most: int) -> list[Group]:
    """It stops at the node that would start one group too many."""
    groups: list[Group] = []
    latest: dict[Level | None, Group] = {}
    group_of: dict[Node, Group] = {}
    for node, around in levels.items():
        level = next((each for each in around if each not in opened), None)
        sources = {group_of[value.node] for value in node.inputs if value.node in group_of}
        group = latest.get(level) if level else None
        # A module that the data leaves and enters again is two groups, or there would be a cycle.
        if group is None or any(group in source.above for source in sources):
            if len(groups) == most:
                break
            group = latest[level] = Group(level)
            groups.append(group)
        group.nodes.append(node)
        group_of[node] = group
        if new := sources - group.above - {group}:
            reached = new.union(*(source.above for source in new))
            for each in (each for each in groups if each is group or group in each.above):
                each.above |= reached
    return groups
