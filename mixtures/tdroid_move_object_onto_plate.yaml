version: 1
description: As in SpatialVLA, OpenVLA and OpenVLA-OFT
datasets:
  - {name: tdroid_move_object_onto_plate, weight: 1.0}
