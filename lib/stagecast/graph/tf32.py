"""Keeping products on coordinates out of TF32, for a TensorRT in which TF32 cannot be turned off.

Such products are rewritten as multiplications and sums, but only in a temporary file that the engine is built from.
The graph that ships keeps them, so that other backends round exactly as PyTorch does.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stagecast.runtime.backends.target import Target
from stagecast.runtime.records import GraphRecord

EXPANSION = "expand_short_products"  # among a graph's rewrites: how many of its products need it


@contextmanager
def safe_from_tf32(onnx_file: Path, record: GraphRecord, target: Target) -> Iterator[Path]:
    """The file to build the engine from: `onnx_file` itself, unless it needs the rewrite on this target."""
    if not target.uses_tf32 or not record.rewrites.get(EXPANSION):
        yield onnx_file
        return
    import onnx  # most builds need none of these

    from stagecast.graph.files import save_model
    from stagecast.graph.passes.expand_short_products import expand_short_products
    from stagecast.graph.passes.graph import export_graph, import_graph, refresh

    graph = import_graph(onnx.load(onnx_file))
    expand_short_products(graph)
    with tempfile.TemporaryDirectory() as folder:
        expanded = Path(folder, onnx_file.name)
        save_model(export_graph(refresh(graph)), expanded)
        yield expanded
