model: {target: "voxel_net:VoxelNet"}
checkpoint: {seed: 0}
data: {target: "voxel_net:samples"}
precisions: [fp32, fp16]
