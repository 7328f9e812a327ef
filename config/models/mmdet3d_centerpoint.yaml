# mmdetection3d's public CenterPoint on 0.2 m pillars, with circle NMS. Supply its checkpoint and nuScenes.
model:
  target: stagecast.models.centerpoint:CenterPoint
  args:
    classes: [car, truck, construction_vehicle, bus, trailer, barrier, motorcycle, bicycle, pedestrian, traffic_cone]
    points_per_pillar: 20
    encoder_channels: [64]
    tasks: [1, 2, 2, 1, 2, 2]
    task_nms_radii: [2.0, 3.4641, 3.1623, 1.0, 0.922, 0.4183]  # the roots of its min_radius
    proposals_per_class: 500
    max_boxes: 83
checkpoint:
  path: weights/mmdet3d_centerpoint.pth
  convert: stagecast.models.importers:mmdet3d_centerpoint
data: {format: nuscenes, path: data/nuscenes}
precisions: [fp16]
stages:
  pillar_encoder: {accelerated: true}
