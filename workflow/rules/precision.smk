rule search:
    input:
        plan=MODEL.plan,
        graphs=for_each_graph(*rules.export.output),
    output:
        choices=MODEL.search,
    log:
        MODEL.log("search"),
    threads: 8
    resources:
        gpu=deployment.gpus,
        mem_mb=16000,
        runtime=240,
    params:
        settings=deployment.settings("search"),
    message:
        "{wildcards.model}/auto: searching for the fastest precisions that hold the gates"
    script:
        "../scripts/search.py"


def search_if_auto(wildcards):
    return [ModelPaths(wildcards.model).search] if wildcards.precision == AUTO else []


rule precision:
    input:
        plan=MODEL.plan,
        onnx=rules.export.output.onnx,
        record=rules.export.output.record,
        choices=search_if_auto,
    output:
        onnx=VARIANT.onnx("{stage}"),
        record=graph_record(VARIANT.onnx("{stage}")),
    log:
        MODEL.log("precision-{precision}-{stage}"),
    threads: step_threads
    resources:
        mem_mb=16000,
        runtime=30,
    params:
        settings=deployment.settings("precision"),
    message:
        "{wildcards.model}/{wildcards.precision}: setting the precision of {wildcards.stage}"
    script:
        "../scripts/precision.py"
