version: 1
description: As in SpatialVLA, OpenVLA and OpenVLA-OFT
datasets:
  - {name: fractal20220817_data, weight: 0.54087122203}
  - {name: kuka, weight: 0.8341046294}
  - {name: bridge_orig, weight: 1.0}
  - {name: taco_play, weight: 2.0}
  - {name: jaco_play, weight: 2.0}
  - {name: berkeley_cable_routing, weight: 3.0}
  - {name: roboturk, weight: 1.0}
  - {name: viola, weight: 2.0}
  - {name: berkeley_autolab_ur5, weight: 1.0}
  - {name: toto, weight: 1.0}
