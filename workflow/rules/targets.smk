# These name one file per variant, so that a model whose plan fails holds up no other.
VARIANTS = [variant for _, variant in deployment.variants()]
DRAFTS = [Work(model).variant(variant.folder.name, variant.target) for model, variant in deployment.variants()]
PAGES = [ModelPaths(model).page for model in deployment.models]


def missing_overview(wildcards):
    if is_overview_whole() or not workflow.is_main_process:
        return []
    set_forced(set(rules.overview.output), is_stale=True)
    return rules.overview.output


def shipped_graphs(wildcards):
    return [variant.onnx(stage) for model, variant in deployment.variants() for stage in graphs_of(model)]


rule evaluate:
    input:
        gates=[draft.evaluation_gate for draft in DRAFTS],


rule benchmark:
    input:
        timings=[variant.benchmark for variant in VARIANTS],


rule bundle:
    input:
        bundles=[variant.bundle / "bundle.json" for variant in VARIANTS],


rule report:
    input:
        pages=PAGES,
        overview=missing_overview,


rule onnx:
    input:
        plans=[Work(model).plan for model in deployment.models],
        graphs=shipped_graphs,
