version: 1
description: As in SpatialVLA, OpenVLA and OpenVLA-OFT
datasets:
  - {name: tdroid_flip_pot_upright, weight: 1.0}
