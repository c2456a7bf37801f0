version: 1
description: As in SpatialVLA
datasets:
  - {name: fractal20220817_data, weight: 1.0}
