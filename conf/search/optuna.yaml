# @package _global_
# python train.py -m search=optuna data.root=training/
defaults:
  - override /hydra/sweeper: optuna

hydra:
  sweeper:
    direction: maximize
    n_trials: 20
    n_jobs: 1
    max_failure_rate: 1.0  # a failed trial does not end the search
    sampler:
      seed: 0
      n_startup_trials: 6
    params:
      optimizer.lr: tag(log, interval(0.001, 0.03))
      augment.rotation: choice(none, quarter, steps)
      augment.zoom: interval(0.0, 0.3)
      augment.colour: interval(0.0, 0.4)
