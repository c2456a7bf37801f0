version: 1
description: As in OpenVLA-OFT
datasets:
  - {name: aloha1_fold_shorts_20_demos, weight: 1.0}
