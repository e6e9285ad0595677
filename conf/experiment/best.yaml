# @package _global_
model:
  encoder: convnext_atto.d2_in1k

trainer:
  max_epochs: 45
  epoch_samples: 1600

optimizer:
  lr: 0.007

augment:
  crop_px: 192
  zoom: 0.2
  colour: 0.25
  plain_end: 0.05
