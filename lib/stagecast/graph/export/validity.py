"""What an exported graph must be before anything measures it: valid, and the same on every run."""

import onnx_graphsurgeon as gs

from stagecast.errors import ExportError
from stagecast.graph.files import check_model
from stagecast.graph.passes.graph import skeleton_of, values_of

RANDOM_OPS = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}


def refuse_random(stage: str, graph: gs.Graph) -> None:
    for node in graph.nodes:
        if node.op in RANDOM_OPS or _drops_out(node):
            raise ExportError(
                f"stage '{stage}': node '{node.name}' draws random numbers, so no backend can match the model. "
                "Draw them in a TorchStage, or turn that off in eval mode."
            )


def refuse_invalid(stage: str, graph: gs.Graph) -> None:
    check_model(skeleton_of(graph), f"the export of stage '{stage}'")


def _drops_out(node: gs.Node) -> bool:
    is_training = node.op == "Dropout" and len(node.inputs) > 2 and bool(values_of(node.inputs[2]))
    return is_training and values_of(node.inputs[1]) != 0
