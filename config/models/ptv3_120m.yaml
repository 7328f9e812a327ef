# Point Transformer V3 at the size used for 120 m range. No public weights fit it, so they are seeded:
# replace `checkpoint` with your own file, and `data` with your own frames.
model:
  target: stagecast.models.ptv3:PTv3
  args:
    point_range: [-122.88, -122.88, -3.0, 122.88, 122.88, 5.04]
    voxel_size: 0.12
    encoder_depths: [2, 2, 2, 2, 2]
    decoder_depths: [0, 0, 1, 1]
    window: 512
checkpoint: {seed: 0}
data:
  target: stagecast.lidar.simulator:SimulatedScenes
  args: {frames: 2, seed: 1, extent: 122.4, azimuth_steps: 1080, sweeps: 2, beams: 64}
precisions: [fp16]
stages:
  encoder: {accelerated: true}
  seg3d_head: {accelerated: true}
