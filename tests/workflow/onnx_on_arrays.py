"""A bundle's graph on the CPU, where `stagecast verify` would run its engine."""

import onnx
from onnx.reference import ReferenceEvaluator

from stagecast.runtime.backends.array_runner import ArrayRunner
from stagecast.verify.bundle_checks import check_against_bundle


class OnnxOnArrays(ArrayRunner):
    executed_by = "onnx"

    def __init__(self, path, signature, plugins, change):
        super().__init__(signature)
        self._change = change
        self._session = ReferenceEvaluator(onnx.load(path), new_ops=list(plugins))

    def execute(self, inputs):
        names = list(self.signature.outputs)
        return self._change(dict(zip(names, self._session.run(names, inputs), strict=True)))


def check_on_cpu(bundle, folder, stage, plugins=(), change=dict):
    """`change` plants a fault in the outputs."""
    runner = OnnxOnArrays(folder / f"{stage}.onnx", bundle.graphs[stage].signature, plugins, change)
    return check_against_bundle(bundle, folder, stage, lambda: runner)
