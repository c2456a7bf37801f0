version: 1
description: As in SpatialVLA, OpenVLA and OpenVLA-OFT
datasets:
  - {name: droid_wipe, weight: 1.0}
