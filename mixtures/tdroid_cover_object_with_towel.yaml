version: 1
description: As in SpatialVLA, OpenVLA and OpenVLA-OFT
datasets:
  - {name: tdroid_cover_object_with_towel, weight: 1.0}
