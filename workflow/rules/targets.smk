def shipped_graphs(wildcards):
    return [variant.onnx(stage) for model, variant in deployment.variants() for stage in graphs_of(model)]


def whole_chain(wildcards):
    """Every step's output, since Snakemake would not replace a missing one in the middle of a chain."""
    files = []
    for model, variant in deployment.variants():
        files += [variant.gate, variant.report, variant.manifest, variant.pipeline_checks]
        for stage in graphs_of(model):
            files += [variant.onnx(stage), variant.build_record(stage), variant.stage_checks(stage)]
    return files


def print_closing_text():
    from stagecast.planning.closing import closing_text

    print(closing_text(deployment), file=sys.stderr)


rule engines:
    default_target: True
    input:
        plans=[ModelPaths(model).plan for model in deployment.steps],
        chain=whole_chain,


rule onnx:
    input:
        plans=rules.engines.input.plans,
        graphs=shipped_graphs,


rule benchmark:
    input:
        timings=[variant.benchmark for _, variant in deployment.variants()],


onsuccess:
    print_closing_text()


onerror:
    print_closing_text()
