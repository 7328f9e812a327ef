"""The model, its graphs and its pipelines, as a job after planning makes them again."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import torch

from stagecast.model.building import build_model
from stagecast.model.declaration import rebuild_stages
from stagecast.model.samples import load_sample
from stagecast.model.stages import GraphStage, Stage, graph_stages
from stagecast.runtime.loading import PipelineCache
from stagecast.runtime.records import GraphPlan
from stagecast.verify.comparison import Frame
from stagecast.verify.edge_frames import recorded_frames
from stagecast.verify.pipeline_checks import frame_of
from stagecast.verify.task import Task, build_task
from stagecast.workflow.job import Job
from stagecast.workflow.manifest import Assembly, VariantInputs
from stagecast.workflow.paths import PROJECT, Work
from stagecast.workflow.planned import FrameList, PlannedModel, PlannedModule, listed_frames
from stagecast.workflow.watcher import ANYWHERE


def planned_stages(
    name: str, planned: PlannedModel | PlannedModule, declarations: Mapping[str, GraphPlan]
) -> tuple[torch.nn.Module, list[Stage]]:
    """Build the model so named, and its stages. The graphs in `declarations` get their planned options.

    The weights' file is not among a job's inputs. `planned` stands for it, with a hash of just the weights that matter.
    """
    model = build_model(planned.factory, PROJECT, Work(name).weights)
    found = {stage: graph.found for stage, graph in declarations.items() if graph.found}

    def as_planned(stage: Stage) -> Stage:
        if not isinstance(stage, GraphStage) or stage.name not in declarations:
            return stage
        declared = declarations[stage.name]
        return dataclasses.replace(
            stage,
            onnx_dynamic_axes=declared.dynamic_axes,
            capacities=declared.capacities,
            half_borders=declared.half_borders,
        )

    return model, [as_planned(stage) for stage in rebuild_stages(model, {}, found)]


def planned_graph(job: Job, module: Path, declaration: Path) -> GraphStage:
    planned = PlannedModule.read(module)
    job.expect_code(planned.code)
    _, stages = planned_stages(job.model, planned, {job.stage: GraphPlan.read(declaration)})
    return next(graph for graph in graph_stages(stages) if graph.name == job.stage)


def planned_pipelines(job: Job, assembly: Assembly, inputs: VariantInputs) -> tuple[PipelineCache, Task, list[str]]:
    """A variant that is not yet published, with its task and the names of its predictions."""
    planned = PlannedModel.read(inputs.model)
    job.expect_code(planned.code)
    paths = Work(job.model).variant(job.wildcards["precision"], job.wildcards["target"])
    manifest = assembly.manifest(job, inputs, paths, Work(job.model).weights)
    pipelines = PipelineCache(paths, manifest)
    task = planned_task(job, planned, pipelines.model(torch.device("cpu")))
    return pipelines, task, planned.predictions


def planned_task(job: Job, planned: PlannedModel, model: torch.nn.Module) -> Task:
    job.watcher.include_modules(ANYWHERE, [planned.task.module])
    return build_task(planned.task, model, PROJECT)


def recorded_samples(frame_list: Path) -> dict[int, Frame]:
    """By their indices in the data source."""
    listed = FrameList.read(frame_list)
    frames = {}
    for place, path in zip(listed.places, listed_frames(frame_list), strict=True):
        has_labels = path.with_suffix(".labels").name in listed.files
        frames[place] = frame_of(load_sample(path, has_labels), listed.name_of(place))
    return frames


def recorded_inputs(frame_list: Path) -> list[Frame]:
    return recorded_frames(listed_frames(frame_list), FrameList.read(frame_list).places)
