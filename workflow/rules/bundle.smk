# The output is one file of the folder, so that the folder is made again if any part of it is damaged.
rule write_bundle:
    input:
        plan=MODEL.plan,
        report=VARIANT.report,
        gate=VARIANT.gate,
    output:
        description=VARIANT.bundle / "bundle.json",
    log:
        MODEL.log("bundle-{precision}-{target}"),
    threads: step_threads
    resources:
        mem_mb=16000,
        runtime=30,
    params:
        settings=deployment.settings("bundle"),
    message:
        "{wildcards.model}/{wildcards.precision}: bundling"
    script:
        "../scripts/bundle.py"
