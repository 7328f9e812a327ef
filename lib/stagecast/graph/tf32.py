"""The form of a graph from which a TensorRT that insists on TF32 builds its engine.

The graph that ships keeps its products, since other backends then round exactly as PyTorch does.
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
        save_model(export_graph(refresh(graph)), expanded := Path(folder, onnx_file.name))
        yield expanded
