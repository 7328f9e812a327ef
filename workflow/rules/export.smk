rule export:
    input:
        plan=MODEL.plan,
    output:
        onnx=MODEL.exported("{stage}"),
        record=graph_record(MODEL.exported("{stage}")),
    log:
        MODEL.log("export-{stage}"),
    resources:
        mem_mb=16000,
        runtime=30,
    params:
        settings=deployment.settings("export"),
    message:
        "{wildcards.model}: exporting {wildcards.stage}"
    script:
        "../scripts/export.py"
