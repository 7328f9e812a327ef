"""Writing down what a variant is made of."""

import os

from stagecast.hashing import file_hash
from stagecast.provenance import git_commit, package_version
from stagecast.runtime.paths import VariantPaths, graph_record, onnx_files
from stagecast.runtime.records import BuildRecord, DeployedGraph, GraphRecord, Manifest
from stagecast.workflow.job import PROJECT, Job


def deployed_graph(variant: VariantPaths, stage: str, accelerated: bool) -> DeployedGraph:
    graph = GraphRecord.read(graph_record(variant.onnx(stage)))
    return DeployedGraph(graph=graph, build=BuildRecord.read(variant.build_record(stage)), accelerated=accelerated)


def manifest(job: Job) -> None:
    variant, config = job.variant, job.settings["config"]
    stages = config["stages"]
    graphs = {
        name: deployed_graph(variant, name, stages.get(name, {}).get("accelerated", False)) for name in job.plan.graphs
    }
    artifacts = [path for name in graphs for path in onnx_files(variant.onnx(name))]
    artifacts += [variant.engine(name) for name, graph in graphs.items() if graph.build.status == "built"]
    # What a renamed stage left behind must not lie beside a report that did not check it.
    for path in {
        *variant.folder.glob("*.onnx"),
        *variant.folder.glob("*.onnx.data"),
        *variant.target_folder.glob("*.engine"),
    } - {*artifacts}:
        path.unlink()

    def relative(path: os.PathLike[str]) -> str:
        return os.path.relpath(path, variant.folder)

    Manifest(
        model=job.model,
        precision=job.wildcards["precision"],
        target=job.target,
        factory=config["model"],
        stage_options=stages,
        plugin_libraries=config["tensorrt"]["plugin_libraries"],
        cuda_graphs=config["tensorrt"]["cuda_graphs"],
        graphs=graphs,
        project=os.path.relpath(PROJECT.resolve(), variant.folder.resolve()),
        weights=relative(job.paths.weights),
        files={relative(path): file_hash(path) for path in [job.paths.weights, *artifacts]},
        code=job.plan.code,
        provenance={
            "config": config,
            "checkpoint": job.settings["checkpoint_hash"],
            "data": job.plan.data.model_dump(),
            "plugin_libraries": job.settings["plugin_hashes"],
            "versions": {"stagecast": package_version("stagecast"), **job.settings["tools"]},
            "framework": job.settings["framework"],
            "git_commit": git_commit(PROJECT),
        },
    ).write(variant.manifest)
