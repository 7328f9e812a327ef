# AWML's base CenterPoint for 121 m, with 10 pillar features. Supply its checkpoint and your frames.
model:
  target: stagecast.models.centerpoint:CenterPoint
  args:
    classes: [car, truck, bus, bicycle, pedestrian]
    point_range: [-122.4, -122.4, -3.0, 122.4, 122.4, 5.0]
    voxel_size: [0.24, 0.24, 8.0]
    use_intensity: false  # true for its j6gen2 and jpntaxi models, which have 11
    backbone_strides: [1, 2, 2]
    tasks: [5]
    task_kernel: 1
    proposals_per_class: 500
checkpoint:
  path: weights/awml_centerpoint.pth
  convert: stagecast.models.importers:mmdet3d_centerpoint
data: {format: bin, path: data/frames}
precisions: [fp16]
stages:
  pillar_encoder: {accelerated: true}
  backbone_neck_head: {accelerated: true}
