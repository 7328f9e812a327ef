# The models that a run deploys. `--config select=a,b` chooses others.
select: [centerpoint_demo]
