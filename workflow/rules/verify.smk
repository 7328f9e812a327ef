rule verify_stage:
    input:
        when_stale("verify_stage"),
        module=result(WORK.module("{stage}")),
        declaration=result(WORK.declaration("{stage}")),
        frames=result(WORK.frames("verify", "{stage}")),
        graph=result(rules.precision.output.record),
        build=result(rules.engine.output.record),
        export=result(rules.export.output.onnx),
        calibration=result(WORK.frames("calibrate", "{stage}")),
    output:
        checks=DRAFT.stage_checks("{stage}"),
    log:
        WORK.log("verify_stage-{precision}-{target}-{stage}"),
    threads: step_threads
    resources:
        gpu=deployment.gpus,
        gpu_model=deployment.gpu_model,
        mem_mb=16000,
        runtime=60,
    params:
        settings=deployment.settings("verify_stage"),
    message:
        "{wildcards.model}/{wildcards.precision}: verifying {wildcards.stage}"
    script:
        "../scripts/verify_stage.py"


rule verify_pipeline:
    input:
        when_stale("verify_pipeline"),
        model=result(WORK.whole_model),
        graphs=for_each_graph(rules.precision.output.record),
        builds=for_each_graph(rules.engine.output.record),
        tunings=tuning_if_asked,
        samples=result(WORK.frames("verify")),
    output:
        checks=DRAFT.pipeline_checks,
    log:
        WORK.log("verify_pipeline-{precision}-{target}"),
    threads: step_threads
    resources:
        gpu=deployment.gpus,
        gpu_model=deployment.gpu_model,
        mem_mb=16000,
        runtime=60,
    params:
        settings=deployment.settings("verify_pipeline"),
    message:
        "{wildcards.model}/{wildcards.precision}: verifying the whole pipeline"
    script:
        "../scripts/verify_pipeline.py"
