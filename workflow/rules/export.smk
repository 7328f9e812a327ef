rule export:
    input:
        when_stale("export"),
        module=result(WORK.module("{stage}")),
        declaration=result(WORK.declaration("{stage}")),
        frames=result(WORK.frames("calibrate", "{stage}")),
    output:
        onnx=WORK.exported("{stage}"),
        record=graph_record(WORK.exported("{stage}")),
    log:
        WORK.log("export-{stage}"),
    resources:
        mem_mb=16000,
        runtime=30,
    params:
        settings=deployment.settings("export"),
    message:
        "{wildcards.model}: exporting {wildcards.stage}"
    script:
        "../scripts/export.py"


rule verify_export:
    input:
        when_stale("verify_export"),
        module=result(WORK.module("{stage}")),
        declaration=result(WORK.declaration("{stage}")),
        frames=result(WORK.frames("verify", "{stage}")),
        onnx=result(rules.export.output.onnx),
        record=result(rules.export.output.record),
    output:
        checks=WORK.export_checks("{stage}"),
    log:
        WORK.log("verify_export-{stage}"),
    threads: step_threads
    resources:
        mem_mb=16000,
        runtime=60,
    params:
        settings=deployment.settings("verify_export"),
    message:
        "{wildcards.model}: verifying the export of {wildcards.stage}"
    script:
        "../scripts/verify_export.py"
