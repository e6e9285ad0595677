defaults:
  - segnet
  - _self_

skips: gate
