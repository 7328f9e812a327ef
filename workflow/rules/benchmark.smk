# It takes many cores as well as the card, since the host's part of a frame is timed too.
rule benchmark_variant:
    input:
        manifest=VARIANT.manifest,
        gate=VARIANT.gate,
    output:
        timings=VARIANT.benchmark,
    log:
        MODEL.log("benchmark-{precision}-{target}"),
    threads: 16
    resources:
        gpu=deployment.gpus,
        mem_mb=16000,
        runtime=30,
    params:
        settings=deployment.settings("benchmark"),
    message:
        "{wildcards.model}/{wildcards.precision}: timing"
    script:
        "../scripts/benchmark.py"
