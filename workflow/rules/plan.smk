# The checkpoint and the frames are no `input`: their content is in the settings, so that `touch`
# rebuilds nothing and a file that was moved into place with an older date is noticed.
checkpoint plan:
    output:
        plan=MODEL.plan,
        weights=MODEL.weights,
        frames=directory(MODEL.frames),
    log:
        MODEL.log("plan"),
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
