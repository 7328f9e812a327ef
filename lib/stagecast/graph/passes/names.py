"""Nodes are named `<module path>/<operator>`, and a merged node joins several such names with `+`."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

import onnx_graphsurgeon as gs

from stagecast.errors import ConfigError, choices


def modules_of(name: str) -> list[str]:
    """A node of the stage's own module has the empty path."""
    return [part.split("/")[0] if "/" in part else "" for part in name.split("+")]


def matching(nodes: Sequence[gs.Node], pattern: str, key: str) -> list[gs.Node]:
    """The nodes that a pattern from config's `key` names, itself or by a module that contains them."""
    globs = (pattern, f"{pattern}/*", f"{pattern}.*")

    def is_named(node: gs.Node) -> bool:
        parts = node.name.split("+")
        return node.name == pattern or any(fnmatchcase(part, glob) for part in parts for glob in globs)

    matches = [node for node in nodes if is_named(node)]
    if not matches:
        raise ConfigError(f"{key}: '{pattern}' matches no node. {choices(pattern, [node.name for node in nodes])}")
    return matches


def name_every_node(graph: gs.Graph) -> None:
    """Passes go by node name, and a user's transform may leave names empty or repeated."""
    seen = set()
    for position, node in enumerate(graph.nodes):
        if not node.name or node.name in seen:
            node.name = f"{node.name or node.op}_{position}"
        seen.add(node.name)
