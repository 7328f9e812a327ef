"""The model and its graphs, as a job after planning rebuilds them."""

import dataclasses

from stagecast.config.schema import Factory
from stagecast.loading.declaration import rebuild_stages
from stagecast.loading.model import build_model
from stagecast.stages import GraphStage, graph_stages
from stagecast.steps.job import PROJECT, Job


def planned_graph(job: Job, stage: str) -> GraphStage:
    planned = job.plan.graphs[stage]
    model = build_model(Factory(**job.settings["model"]), PROJECT, job.paths.weights)
    graphs = graph_stages(rebuild_stages(model, {}, (list(planned.inputs), planned.outputs)))
    graph = next(graph for graph in graphs if graph.name == stage)
    return dataclasses.replace(
        graph,
        onnx_dynamic_axes=planned.dynamic_axes,
        capacities=planned.capacities,
        half_borders=planned.half_borders,
    )
