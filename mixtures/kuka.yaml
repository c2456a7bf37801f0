version: 1
description: As in SpatialVLA
datasets:
  - {name: kuka, weight: 1.0}
