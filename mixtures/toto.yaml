version: 1
description: As in SpatialVLA
datasets:
  - {name: toto, weight: 1.0}
