# AWML's CenterPoint for 50 m, with 9 pillar features. Supply its checkpoint and your frames.
model:
  target: stagecast.models.centerpoint:CenterPoint
  args:
    classes: [car, truck, bus, bicycle, pedestrian]
    point_range: [-51.2, -51.2, -3.0, 51.2, 51.2, 5.0]
    voxel_size: [0.16, 0.16, 8.0]
    use_intensity: false
    pillar_center_z: false
    backbone_strides: [1, 2, 2]
    neck_scales: [1, 2, 4]
    tasks: [5]
    task_kernel: 1
    proposals_per_class: 500
checkpoint:
  path: weights/awml_centerpoint_short_range.pth
  convert: stagecast.models.importers:mmdet3d_centerpoint
data: {format: bin, path: data/frames}
precisions: [fp16]
stages:
  pillar_encoder: {accelerated: true}
