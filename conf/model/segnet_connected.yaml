defaults:
  - segnet
  - _self_

skips: add
