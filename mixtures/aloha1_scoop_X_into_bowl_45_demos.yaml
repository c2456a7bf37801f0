version: 1
description: As in OpenVLA-OFT
datasets:
  - {name: aloha1_scoop_X_into_bowl_45_demos, weight: 1.0}
