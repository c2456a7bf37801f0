version: 1
description: As in OpenVLA-OFT
datasets:
  - {name: libero_spatial_no_noops, weight: 1.0}
  - {name: libero_object_no_noops, weight: 1.0}
  - {name: libero_goal_no_noops, weight: 1.0}
  - {name: libero_10_no_noops, weight: 1.0}
