"""A stage's module to fp32 ONNX."""

import gc
from pathlib import Path
from typing import NamedTuple, Self

from stagecast.model.config import Onnx
from stagecast.runtime.backends.signature import Signature
from stagecast.runtime.records import GraphPlan, GraphRecord
from stagecast.workflow.job import Job
from stagecast.workflow.planned import PlannedModule, listed_frames
from stagecast.workflow.step import ConfiguredModel, Step, Wildcards


class Export(Step):
    onnx: Onnx

    class Inputs(NamedTuple):
        module: Path
        declaration: Path
        frames: Path

    class Outputs(NamedTuple):
        onnx: Path
        record: Path

    @classmethod
    def configure(cls, model: ConfiguredModel, wildcards: Wildcards) -> Self:
        return cls(onnx=model.config.onnx)

    def run(self, job: Job, inputs: Inputs, outputs: Outputs) -> None:
        import safetensors.torch

        from stagecast.graph.export.exporter import export_stage
        from stagecast.workflow.rebuilding import planned_graph
        from stagecast.workflow.shipping import write_graph

        module = PlannedModule.read(inputs.module)
        declaration = GraphPlan.read(inputs.declaration)
        example = safetensors.torch.load_file(listed_frames(inputs.frames)[declaration.example])
        # The key leaves out the weights, so that another checkpoint of the same model needs no second trace.
        interface = declaration.model_dump(include={"inputs", "outputs", "dynamic_axes", "input_types"})
        trace_key = [job.stage, self, interface, module.factory, module.code, module.program]
        stage = planned_graph(job, inputs.module, inputs.declaration)
        model, rewrites = export_stage(stage, example, self.onnx, job.store, trace_key)
        del stage  # writing and checking the graph take twice its size
        gc.collect()
        record = GraphRecord(signature=Signature.of(model), weights=module.weights, rewrites=rewrites)
        write_graph(model, record, outputs.onnx)
