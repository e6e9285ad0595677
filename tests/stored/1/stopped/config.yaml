seed: 0
minutes: null
data:
  root: data
  images: null
  labels: null
  bands: null
  pixel_size: null
  road_value: null
  road_width_m: 4.0
  label_threshold: 191.0
  val_fraction: 0.25
  fold: null
  split_seed: 0
  leaky_split: false
model:
  _target_: roadseg.networks.fpn.FPN
  scale: auto
  road_px: 24.0
  widths:
  - 4
  - 6
  - 8
  depth: 0
  encoder: null
trainer:
  max_epochs: 3
  epoch_samples: 400
  batch_size: 8
  patience: null
  accelerator: cpu
  devices: 1
  precision: 32
optimizer:
  name: shampoo
  lr: 0.01
  weight_decay: 0.05
  schedule: linear
  dice_weight: 1.0
augment:
  crop_px: 64
  rotation: steps
  flip: true
  zoom: 0.15
  colour: 0.15
  plain_end: 0.3
