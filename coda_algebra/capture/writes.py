"""Tell writes in place that can be observed from private ones, which only make a new value."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Mapping

from torch import fx

from coda_algebra.capture.fragments import Fragment
from coda_algebra.capture.values import example, operands, storages, tensors


def resolve_writes(
    graph: fx.Graph, fragments: Mapping[fx.Node, Fragment], untracked: Container[fx.Node]
) -> tuple[set[int], set[fx.Node]]:
    """Point the readers of a private write at its result.

    Return the storages of all other writes, and the values that come after every write to theirs.
    """
    position = {node: i for i, node in enumerate(graph.nodes)}
    aliases: dict[int, list[fx.Node]] = defaultdict(list)
    private: Counter[int] = Counter()
    changed: set[int] = set()
    writes: dict[int, list[int]] = defaultdict(list)  # their positions

    def later_users(value: fx.Node, write: fx.Node) -> list[fx.Node]:
        return [user for user in value.users if position[user] > position[write]]

    def escapes(value: fx.Node) -> bool:
        """Whether a value is an input, or is held by a call that could not be followed."""
        calls = (fragments[x] for x in (value, *value.users) if x in fragments)
        return value not in fragments or any(call.ordered for call in calls)

    def is_private(write: fx.Node, target: fx.Node) -> bool:
        keeps_history = write in untracked and example(target).requires_grad
        sharing = {x for storage in storages(target) for x in aliases[storage]}
        seen = any(escapes(x) or (x is not target and later_users(x, write)) for x in sharing)
        return fragments[write].result is not None and not keeps_history and not seen

    for node in graph.nodes:
        for target in [operands(node)[i] for i in fragments.get(node, Fragment()).writes]:
            for storage in storages(target):
                writes[storage].append(position[node])
            if is_private(node, target):
                private.update(storages(target))
                for user in later_users(target, node):
                    user.replace_input_with(target, node)
            else:
                changed |= storages(target)
        for storage in storages(node):
            aliases[storage].append(node)

    # A call that could not be followed still leaves its writes in the fakes' version counters.
    unsettled: set[fx.Node] = set()
    for storage, nodes in aliases.items():
        versions = (x._version for node in nodes for x in tensors(node) if not x.is_inference())
        if (count := max(versions, default=0)) > private[storage]:
            changed.add(storage)
        followed = count <= len(writes[storage]) and not any(map(escapes, nodes))
        last = max(writes[storage], default=0) if followed else len(position)
        unsettled.update(node for node in nodes if position[node] < last)
    return changed, position.keys() - unsettled
