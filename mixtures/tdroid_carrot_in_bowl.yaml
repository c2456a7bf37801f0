version: 1
description: As in SpatialVLA, OpenVLA and OpenVLA-OFT
datasets:
  - {name: tdroid_carrot_in_bowl, weight: 1.0}
