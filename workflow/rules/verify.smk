rule verify_stage:
    input:
        plan=MODEL.plan,
        onnx=rules.precision.output.onnx,
        engine=rules.engine.output.record,
    output:
        checks=VARIANT.stage_checks("{stage}"),
    log:
        MODEL.log("verify_stage-{precision}-{target}-{stage}"),
    threads: step_threads
    resources:
        gpu=deployment.gpus,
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
        plan=MODEL.plan,
        manifest=VARIANT.manifest,
    output:
        checks=VARIANT.pipeline_checks,
    log:
        MODEL.log("verify_pipeline-{precision}-{target}"),
    threads: step_threads
    resources:
        gpu=deployment.gpus,
        mem_mb=16000,
        runtime=60,
    params:
        settings=deployment.settings("verify_pipeline"),
    message:
        "{wildcards.model}/{wildcards.precision}: verifying the whole pipeline"
    script:
        "../scripts/verify_pipeline.py"
