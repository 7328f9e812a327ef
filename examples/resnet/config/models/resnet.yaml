# A ResNet-18 as `transformers` has it, with its trained weights. Put some JPEG or PNG files in photos/ first.
model:
  target: transformers:ResNetForImageClassification.from_pretrained
  args: {pretrained_model_name_or_path: microsoft/resnet-18}
checkpoint: {from_model: true}
data:
  format: images
  path: photos
  transform:
    target: transformers:AutoImageProcessor.from_pretrained
    args: {pretrained_model_name_or_path: microsoft/resnet-18}
task: classification
precisions: [fp16]
