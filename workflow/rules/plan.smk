# The weights, the frames and each stage's files lie beside the plan. Their names are known only once it has run.
checkpoint plan:
    input:
        when_stale("plan"),
    output:
        plan=WORK.plan,
    log:
        WORK.log("plan"),
    threads: 8
    resources:
        mem_mb=16000,
        runtime=30,
    params:
        settings=deployment.settings("plan"),
    message:
        "{wildcards.model}: finding the stages and recording their inputs"
    script:
        "../scripts/plan.py"
