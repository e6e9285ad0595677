defaults:
  - _self_
  - data: default
  - model: fpn
  - experiment: null
  - search: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
minutes: null  # wall time for the whole process; takes precedence over trainer.max_epochs
init: null  # a model to fine-tune: ready, a run directory, a model file or an MLflow URI
run_dir: null  # a new directory below runs/
resume: null  # a run directory to continue

trainer:  # +trainer.NAME=VALUE passes any other argument to Lightning's Trainer
  max_epochs: 12
  epoch_samples: auto  # crops in an epoch
  batch_size: auto  # for each device
  patience: null  # stop after this many epochs without a better val/f1
  num_workers: null  # processes that cut crops on the CPU; by default there are none, and a GPU cuts its own
  accelerator: auto  # auto, cpu, or gpu (also cuda)
  devices: 1  # a count or a list of GPU indices; more than one trains with DDP
  precision: auto  # auto is mixed where the hardware supports it; or 32, bf16-mixed or 16-mixed

optimizer:
  _target_: null  # any optimizer class, in place of name; +optimizer.NAME=VALUE passes an argument
  name: shampoo  # or adamw; or adam, whose weight decay is an L2 penalty
  lr: auto
  weight_decay: 0.05
  schedule: linear  # 5% warm-up, then down to zero; or paper: times 0.1 every 10,000 steps
  dice_weight: 1.0  # the default loss is cross-entropy plus this much Dice

loss:
  _target_: null  # any loss(logits, mask); +loss.NAME=VALUE passes an argument

scheduler:
  _target_: null  # any learning rate scheduler, in place of optimizer.schedule

callbacks: {}  # +callbacks.NAME._target_=CLASS adds a Lightning callback

augment:
  crop_px: auto  # in working pixels
  rotation: steps  # none, quarter, steps (of 5 degrees) or every (one crop at each of 71 angles, for each image)
  flip: true
  zoom: 0.15
  colour: 0.15
  plain_end: 0.3  # this last fraction of training uses only flips and quarter turns
  transforms: {}  # +augment.transforms.NAME._target_=CLASS adds an albumentations transform

auto:  # the values that auto stands for on each device, and their replacements when init is given
  cpu:
    trainer: {epoch_samples: 800, batch_size: 8}
    optimizer: {lr: 0.01}
    augment: {crop_px: 160}
  cuda:
    trainer: {epoch_samples: 6400, batch_size: 32}
    optimizer: {lr: 0.01}
    augment: {crop_px: 256}
  init:
    optimizer: {lr: 0.007}

hydra:
  run:
    dir: .  # a run creates its own directory, once its settings and data have passed their checks
  sweep:
    dir: ${run_dir}
    subdir: ${hydra.job.num}
  output_subdir: null
  job:
    name: roadseg
  callbacks:
    sweep:
      _target_: roadseg.cli.sweeps.SweepCallback
