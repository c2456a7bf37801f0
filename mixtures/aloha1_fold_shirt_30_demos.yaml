version: 1
description: As in OpenVLA-OFT
datasets:
  - {name: aloha1_fold_shirt_30_demos, weight: 1.0}
