# autoware-ml's PTv3 for segmentation at 122 m, which labels single sweeps. Supply its checkpoint and your frames.
model:
  target: stagecast.models.ptv3:PTv3
  args:
    classes: [car, truck, bus, bicycle, pedestrian, traffic_cone, barrier, debris, drivable_surface, other_flat_surface,
              vegetation, manmade, vertical_thin, other_stuff, noise]
    point_range: [-122.88, -122.88, -3.0, 122.88, 122.88, 5.0]
    voxel_size: 0.12
    origin: aligned
    encoder_depths: [2, 2, 2, 2, 2]
    decoder_depths: [0, 0, 1, 1]
    window: 512
    convolve_skip: true
    curves: 2  # it trains with 4, but no level here has a third block to take the third
checkpoint:
  path: weights/autoware_ml_ptv3.ckpt
  convert: stagecast.models.importers:autoware_ml_ptv3
data: {format: bin, path: data/frames}
precisions: [fp16]
stages:
  encoder: {accelerated: true}
  seg3d_head: {accelerated: true}
