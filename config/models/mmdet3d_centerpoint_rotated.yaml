# mmdetection3d's public CenterPoint on 0.2 m pillars, with its default rotated NMS. Supply its checkpoint and nuScenes.
model:
  target: stagecast.models.centerpoint:CenterPoint
  args:
    classes: [car, truck, construction_vehicle, bus, trailer, barrier, motorcycle, bicycle, pedestrian, traffic_cone]
    points_per_pillar: 20
    encoder_channels: [64]
    tasks: [1, 2, 2, 1, 2, 2]
    task_nms_iou: 0.2
    proposals_per_class: 500
    max_boxes: 83
checkpoint:
  path: weights/mmdet3d_centerpoint_rotated.pth
  convert: stagecast.models.importers:mmdet3d_centerpoint
data: {format: nuscenes, path: data/nuscenes}
precisions: [fp16]
stages:
  pillar_encoder: {accelerated: true}
