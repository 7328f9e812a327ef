rule precision:
    input:
        plan=MODEL.plan,
        onnx=rules.export.output.onnx,
        record=rules.export.output.record,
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
