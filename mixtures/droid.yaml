version: 1
description: As in SpatialVLA
datasets:
  - {name: droid, weight: 1.0}
