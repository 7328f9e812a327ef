# It takes many cores as well as the card, since the host's part of a frame is timed too.
rule benchmark_variant:
    input:
        when_stale("benchmark_variant"),
        model=result(WORK.whole_model),
        graphs=for_each_graph(rules.precision.output.record),
        builds=for_each_graph(rules.engine.output.record),
        tunings=tuning_if_asked,
        samples=result(WORK.frames("verify")),
        gate=result(DRAFT.gate),
    output:
        timings=update(VARIANT.benchmark),
    log:
        WORK.log("benchmark_variant-{precision}-{target}"),
    threads: 16
    resources:
        gpu=deployment.gpus,
        gpu_model=deployment.gpu_model,
        mem_mb=16000,
        runtime=30,
    params:
        settings=deployment.settings("benchmark_variant"),
    message:
        "{wildcards.model}/{wildcards.precision}: timing"
    script:
        "../scripts/benchmark_variant.py"
