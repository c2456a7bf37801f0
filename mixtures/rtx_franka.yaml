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
  - {name: stanford_hydra_dataset_converted_externally_to_rlds, weight: 1.0}
  - {name: austin_buds_dataset_converted_externally_to_rlds, weight: 3.0}
  - {name: nyu_franka_play_dataset_converted_externally_to_rlds, weight: 3.0}
  - {name: maniskill_dataset_converted_externally_to_rlds, weight: 0.1}
  - {name: furniture_bench_dataset_converted_externally_to_rlds, weight: 0.1}
  - {name: cmu_franka_exploration_dataset_converted_externally_to_rlds, weight: 5.0}
  - {name: austin_sailor_dataset_converted_externally_to_rlds, weight: 1.0}
  - {name: austin_sirius_dataset_converted_externally_to_rlds, weight: 1.0}
  - {name: berkeley_rpt_converted_externally_to_rlds, weight: 1.0}
  - {name: kaist_nonprehensile_converted_externally_to_rlds, weight: 3.0}
  - {name: stanford_robocook_converted_externally_to_rlds, weight: 1.0}
  - {name: iamlab_cmu_pickup_insert_converted_externally_to_rlds, weight: 1.0}
  - {name: utaustin_mutex, weight: 1.0}
  - {name: cmu_play_fusion, weight: 1.0}
