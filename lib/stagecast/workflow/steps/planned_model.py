"""The model and its graphs, as a job after planning rebuilds them."""

import dataclasses

import torch

from stagecast.model.building import build_model
from stagecast.model.config import Factory
from stagecast.model.declaration import rebuild_stages
from stagecast.model.stages import GraphStage, Stage, graph_stages
from stagecast.workflow.job import PROJECT, Job


def planned_stages(job: Job) -> tuple[torch.nn.Module, list[Stage]]:
    model = build_model(Factory(**job.settings["model"]), PROJECT, job.paths.weights)
    first = next(iter(job.plan.graphs.values()))

    def as_planned(graph: GraphStage) -> GraphStage:
        planned = job.plan.graphs[graph.name]
        return dataclasses.replace(
            graph,
            onnx_dynamic_axes=planned.dynamic_axes,
            capacities=planned.capacities,
            half_borders=planned.half_borders,
        )

    stages = rebuild_stages(model, {}, (list(first.inputs), first.outputs))
    return model, [as_planned(stage) if isinstance(stage, GraphStage) else stage for stage in stages]


def planned_graph(job: Job, stage: str) -> GraphStage:
    return next(graph for graph in graph_stages(planned_stages(job)[1]) if graph.name == stage)
