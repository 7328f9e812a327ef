"""Writing down what a variant is made of."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from pydantic import BaseModel

from stagecast.hashing import file_hash
from stagecast.runtime.paths import VariantPaths
from stagecast.runtime.records import BuildRecord, DeployedGraph, GraphRecord, Manifest, Tuning
from stagecast.workflow.paths import PROJECT
from stagecast.workflow.planned import PlannedModel
from stagecast.workflow.step import ConfiguredModel, Machine

if TYPE_CHECKING:
    from stagecast.workflow.job import Job


class VariantInputs(Protocol):
    """The records hold the hashes of the graphs and engines that lie beside them."""

    @property
    def model(self) -> Path: ...
    @property
    def graphs(self) -> list[Path]: ...
    @property
    def builds(self) -> list[Path]: ...
    @property
    def tunings(self) -> list[Path]: ...  # one, or none where the variant is not tuned


class Assembly(BaseModel):
    """The settings that decide how a variant's stages run together."""

    machine: Machine
    accelerated: dict[str, bool]  # of the stages for which config decides
    is_tuned: bool

    @classmethod
    def of(cls, model: ConfiguredModel) -> Assembly:
        stages = sorted(model.config.stages.items())
        accelerated = {name: options.accelerated for name, options in stages if options.accelerated is not None}
        return cls(machine=model.machine, accelerated=accelerated, is_tuned=model.is_tuned)

    def manifest(self, job: Job, inputs: VariantInputs, paths: VariantPaths, weights: Path) -> Manifest:
        """For the variant as it lies, or will lie, at `paths`."""
        planned = PlannedModel.read(inputs.model)
        files = {os.path.relpath(weights, paths.folder): planned.weights}
        tuning = read_tuning(inputs)
        files |= {f"{paths.target}/{name}": content for name, content in tuning.files.items()}
        graphs = {}
        for graph, build in zip(inputs.graphs, inputs.builds, strict=True):
            stage = graph.name.removesuffix(".graph.json")
            is_accelerated = self.accelerated.get(stage, stage in tuning.accelerated)
            deployed = deployed_graph(graph, build, is_accelerated)
            graphs[stage] = deployed
            files |= deployed.graph.files
            if deployed.build.engine:
                files[str(paths.engine(stage).relative_to(paths.folder))] = deployed.build.engine
        return Manifest(
            model=job.model,
            precision=job.wildcards["precision"],
            target=self.machine.target,
            factory=planned.factory,
            stage_options=planned.stage_options,
            plugin_libraries=[str(path) for path in self.machine.plugin_libraries],
            cuda_graphs=self.machine.cuda_graphs,
            graphs=graphs,
            project=os.path.relpath(PROJECT.resolve(), paths.folder.resolve()),
            weights=os.path.relpath(weights, paths.folder),
            files=files,
            code=planned.code,
            planned=file_hash(inputs.model),
            found=planned.found,
            only_graph=planned.only_graph,
            is_sequence=planned.is_sequence,
            provenance={},
        )


def read_tuning(inputs: VariantInputs) -> Tuning:
    return Tuning.read(inputs.tunings[0]) if inputs.tunings else Tuning()


def deployed_graph(graph: Path, build: Path, accelerated: bool) -> DeployedGraph:
    return DeployedGraph(graph=GraphRecord.read(graph), build=BuildRecord.read(build), accelerated=accelerated)
