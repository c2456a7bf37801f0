version: 1
description: As in SpatialVLA, OpenVLA and OpenVLA-OFT
datasets:
  - {name: bridge_orig, weight: 1.0}
  - {name: fractal20220817_data, weight: 1.0}
