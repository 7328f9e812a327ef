# These name one file per variant, so that a model whose plan fails holds up no other.
PAGES = [ModelPaths(model).page for model in deployment.steps]
VARIANTS = [variant for _, variant in deployment.variants()]


def shipped_graphs(wildcards):
    return [variant.onnx(stage) for model, variant in deployment.variants() for stage in graphs_of(model)]


rule engines:
    default_target: True
    input:
        gates=[variant.gate for variant in VARIANTS],
        pages=PAGES,


rule evaluate:
    input:
        gates=[variant.evaluation_gate for variant in VARIANTS],


rule benchmark:
    input:
        timings=[variant.benchmark for variant in VARIANTS],


rule bundle:
    input:
        bundles=[variant.bundle / "bundle.json" for variant in VARIANTS],


rule report:
    input:
        pages=PAGES,


rule onnx:
    input:
        plans=[ModelPaths(model).plan for model in deployment.steps],
        graphs=shipped_graphs,
