# @package _global_
defaults:
  - override /model: segnet_gate

paper:
  network: roadseg.networks.segnet.StridedSegNet
  widths: [32, 64, 64, 64, 64]
  scale: 0.56  # 400 pixels become 224

trainer:
  max_epochs: 9
  epoch_samples: 1600  # unused, since an epoch is every rotated copy
  batch_size: 50

optimizer:
  name: adam
  lr: 0.001
  weight_decay: 0.0001
  schedule: paper
  dice_weight: 0.0

augment:
  crop_px: 224
  rotation: every
  flip: false
  zoom: 0.0
  colour: 0.0
  plain_end: 0.0
