# A small Point Transformer V3 fitted on simulated scenes. It needs no download and no GPU.
model:
  target: stagecast.models.ptv3:PTv3
  args:
    classes: [car, truck, pedestrian, wall, pole, bush, ground]
    point_range: [-60.0, -60.0, -4.0, 60.0, 60.0, 6.0]
    voxel_size: 0.25
    feature_scales: [0.02, 0.02, 1.0, 0.02]
    encoder_channels: [16, 32, 32, 32, 48]
    encoder_depths: [1, 1, 2, 1, 1]
    decoder_channels: [32, 32, 32, 32]
    decoder_depths: [0, 0, 1, 0]
    window: 64
checkpoint: weights/ptv3_demo.safetensors
data:
  target: stagecast.lidar.simulator:SimulatedScenes
  args: {frames: 260, seed: 1, sweeps: 1, point_labels: true}
  verification_frames: 16
precisions: [fp32, fp16]
quantization: {smoothquant: 0.5}
verification:
  agreement: {flips: 0.001}
  quantized_agreement: {flips: 0.005}
fit:
  data:
    target: stagecast.lidar.simulator:SimulatedScenes
    args: {frames: 8000, seed: 0, sweeps: 1, point_labels: true}
  steps: 3000
  batch_size: 1
  learning_rate: 0.006
