version: 1
description: As in OpenVLA and OpenVLA-OFT
datasets:
  - {name: libero_goal_no_noops, weight: 1.0}
