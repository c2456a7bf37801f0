version: 1
description: As in SpatialVLA, OpenVLA and OpenVLA-OFT
datasets:
  - {name: tdroid_pour_corn_in_pot, weight: 1.0}
