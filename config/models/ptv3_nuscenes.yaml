# Point Transformer V3 at the size used for nuScenes. No public weights fit it, so they are seeded:
# replace `checkpoint` with your own file, and `data` with your own frames.
model:
  target: stagecast.models.ptv3:PTv3
  args:
    point_range: [-51.2, -51.2, -5.0, 51.2, 51.2, 3.0]
    voxel_size: 0.05
    window: 1024
checkpoint: {seed: 0}
data:
  target: stagecast.lidar.simulator:SimulatedScenes
  args: {frames: 2, seed: 1, extent: 51.2, azimuth_steps: 1080, sweeps: 4}
precisions: [fp16]
stages:
  encoder: {accelerated: true}
  seg3d_head: {accelerated: true}
