# The engine itself is no `output`, because a graph that needs an absent plugin has only the record.
rule engine:
    input:
        when_stale("engine"),
        declaration=result(WORK.declaration("{stage}")),
        onnx=result(rules.precision.output.onnx),
        record=result(rules.precision.output.record),
    output:
        record=DRAFT.build_record("{stage}"),
    log:
        WORK.log("engine-{precision}-{target}-{stage}"),
    resources:
        gpu=deployment.gpus,
        gpu_model=deployment.gpu_model,
        mem_mb=16000,
        runtime=120,
    params:
        settings=deployment.settings("engine"),
    message:
        "{wildcards.model}/{wildcards.precision}: building the engine of {wildcards.stage}"
    script:
        "../scripts/engine.py"
