rule measure_metric:
    input:
        plan=MODEL.plan,
        manifest=VARIANT.manifest,
    output:
        checks=VARIANT.evaluation_checks,
    log:
        MODEL.log("evaluate-{precision}-{target}"),
    threads: step_threads
    resources:
        gpu=deployment.gpus,
        mem_mb=16000,
        runtime=240,
    params:
        settings=deployment.settings("evaluate"),
    message:
        "{wildcards.model}/{wildcards.precision}: evaluating"
    script:
        "../scripts/evaluate.py"


rule judge_evaluation:
    input:
        report=VARIANT.report,
        manifest=VARIANT.manifest,
        checks=VARIANT.evaluation_checks,
    output:
        gate=VARIANT.evaluation_gate,
    log:
        MODEL.log("judge_evaluation-{precision}-{target}"),
    localrule: True
    resources:
        mem_mb=1000,
        runtime=5,
    params:
        settings=deployment.settings("judge_evaluation"),
    message:
        "{wildcards.model}/{wildcards.precision}: judging the metric"
    script:
        "../scripts/judge_evaluation.py"
