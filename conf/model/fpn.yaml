_target_: roadseg.networks.fpn.FPN
widths: [32, 64, 96]  # channels at strides 4, 8 and 16; a fourth width adds a stage at stride 32
depth: 1  # residual blocks in each stage of the built-in encoder, or a list with a count for each stage
encoder: null  # or a timm name, such as resnet18; its ImageNet weights are downloaded once
scale: auto  # working pixels for each image pixel; auto chooses it from the width of the roads
road_px: 24  # the road width, in working pixels, that auto aims for
