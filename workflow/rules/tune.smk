rule tune:
    input:
        when_stale("tune"),
        model=result(WORK.whole_model),
        declarations=for_each_graph(WORK.declaration("{stage}")),
        graphs=for_each_graph(rules.precision.output.record),
        builds=for_each_graph(rules.engine.output.record),
        samples=result(WORK.frames("calibrate")),
    output:
        record=DRAFT.tuning,
    log:
        WORK.log("tune-{precision}-{target}"),
    threads: step_threads
    resources:
        gpu=deployment.gpus,
        gpu_model=deployment.gpu_model,
        mem_mb=16000,
        runtime=30,
    params:
        settings=deployment.settings("tune"),
    message:
        "{wildcards.model}/{wildcards.precision}: compiling kernels"
    script:
        "../scripts/tune.py"


def tuning_if_asked(wildcards):
    return [result(DRAFT.tuning)(wildcards)] if deployment.models[wildcards.model].is_tuned else []
