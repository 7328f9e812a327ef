# Pointcept's PT-v3m1 for nuScenes, which labels single sweeps. Supply its checkpoint and your frames.
model:
  target: stagecast.models.ptv3:PTv3
  args:
    point_range: [-200.0, -200.0, -50.0, 200.0, 200.0, 50.0]  # it crops nothing, so this only has to hold every point
    origin: frame
    stem_kernel: 5
    convolve_skip: true
    curves: 4
    hilbert_margin: 1
checkpoint:
  path: weights/pointcept_ptv3.pth
  convert: stagecast.models.importers:pointcept_ptv3
data: {format: bin, path: data/frames}
precisions: [fp16]
stages:
  encoder: {accelerated: true}
  seg3d_head: {accelerated: true}
