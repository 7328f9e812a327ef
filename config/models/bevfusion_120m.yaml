# BEVFusion (LiDAR only) at the size used for 120 m range. No public weights fit it, so they are seeded:
# replace `checkpoint` with your own file, and `data` with your own frames.
model:
  target: stagecast.models.bevfusion:BEVFusion
  args:
    point_range: [-122.4, -122.4, -3.0, 122.4, 122.4, 5.0]
    voxel_size: [0.17, 0.17, 0.2]
    max_time_lag: 0.2
    proposals: 500
    peak_classes: [car, truck, bus, barrier]
    shared_conv_norm_act: false
    branch_channels: 64
checkpoint: {seed: 0}
data:
  target: stagecast.lidar.simulator:SimulatedScenes
  args: {frames: 2, seed: 1, extent: 122.4, azimuth_steps: 1080, sweeps: 2, beams: 128}
precisions: [fp16]
stages:
  sparse_encoder: {accelerated: true}
