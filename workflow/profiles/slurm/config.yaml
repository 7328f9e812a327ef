# stagecast run --workflow-profile slurm engines. docs/clusters.md says what to add for your cluster.
executor: slurm
jobs: 100
cores: 64
keep-going: true
scheduler: greedy
quiet: [host, reason]
# A preempted job is put back in the queue, and one that was lost is submitted again.
slurm-requeue: true
retries: 2
latency-wait: 60
# Slurm hands out the cards, so the limit of one job a local card must not apply.
resources: [gpu=1000]
# rules/currency.smk decides what runs, also after a job was killed.
rerun-triggers: [mtime]
ignore-incomplete: true
