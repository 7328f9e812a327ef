# DETR as `transformers` has it, with its trained weights; it needs timm. Put some JPEG or PNG files in photos/ first.
# Photos of several shapes give an engine for a range of sizes.
model:
  target: transformers:DetrForObjectDetection.from_pretrained
  args: {pretrained_model_name_or_path: facebook/detr-resnet-50}
checkpoint: {from_model: true}
data:
  format: images
  path: photos
  transform:
    target: transformers:AutoImageProcessor.from_pretrained
    args: {pretrained_model_name_or_path: facebook/detr-resnet-50, size: {shortest_edge: 256, longest_edge: 512}}
precisions: [fp16]
