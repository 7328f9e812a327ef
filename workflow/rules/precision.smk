rule search:
    input:
        when_stale("search"),
        plan=result(WORK.plan),
        model=result(WORK.whole_model),
        samples=result(WORK.frames("calibrate")),
        onnx=for_each_graph(rules.export.output.onnx),
        records=for_each_graph(rules.export.output.record),
        calibration=for_each_graph(WORK.frames("calibrate", "{stage}")),
        quantization=for_each_graph(WORK.frames("quantize", "{stage}")),
    output:
        choices=WORK.search,
    log:
        WORK.log("search"),
    threads: 8
    resources:
        gpu=deployment.gpus,
        gpu_model=deployment.gpu_model,
        mem_mb=16000,
        runtime=240,
    params:
        settings=deployment.settings("search"),
    message:
        "{wildcards.model}: searching for the fastest precisions that hold the gates"
    script:
        "../scripts/search.py"


def search_if_auto(wildcards):
    return [result(WORK.search)(wildcards)] if wildcards.precision == AUTO else []


def calibration_frames(wildcards):
    precision = deployment.project.models[wildcards.model].stage_precision(wildcards.stage, wildcards.precision)
    parts = ["calibrate", "quantize"] if precision in QUANTIZED else ["calibrate"]
    return [result(WORK.frames(part, "{stage}"))(wildcards) for part in parts]


rule precision:
    input:
        when_stale("precision"),
        declaration=result(WORK.declaration("{stage}")),
        onnx=result(rules.export.output.onnx),
        record=result(rules.export.output.record),
        frames=calibration_frames,
        choices=search_if_auto,
    output:
        onnx=DRAFT.onnx("{stage}"),
        record=graph_record(DRAFT.onnx("{stage}")),
    log:
        WORK.log("precision-{precision}-{stage}"),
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


rule publish_graph:
    input:
        when_stale("publish_graph"),
        onnx=result(rules.precision.output.onnx),
        record=result(rules.precision.output.record),
    output:
        onnx=update(VARIANT.onnx("{stage}")),
    log:
        WORK.log("publish_graph-{precision}-{stage}"),
    localrule: True
    resources:
        mem_mb=1000,
        runtime=5,
    params:
        settings=deployment.settings("publish_graph"),
    message:
        "{wildcards.model}/{wildcards.precision}: publishing {wildcards.stage}"
    script:
        "../scripts/publish_graph.py"
