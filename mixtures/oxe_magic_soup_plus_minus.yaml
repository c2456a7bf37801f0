version: 1
description: As in OpenVLA and OpenVLA-OFT
datasets:
  - {name: fractal20220817_data, weight: 1.0}
  - {name: kuka, weight: 0.8341046294}
  - {name: bridge_orig, weight: 1.0}
  - {name: taco_play, weight: 2.0}
  - {name: jaco_play, weight: 1.0}
  - {name: berkeley_cable_routing, weight: 1.0}
  - {name: roboturk, weight: 2.0}
  - {name: viola, weight: 2.0}
  - {name: berkeley_autolab_ur5, weight: 2.0}
  - {name: toto, weight: 1.0}
  - {name: stanford_hydra_dataset_converted_externally_to_rlds, weight: 2.0}
  - {name: austin_buds_dataset_converted_externally_to_rlds, weight: 1.0}
  - {name: nyu_franka_play_dataset_converted_externally_to_rlds, weight: 3.0}
  - {name: furniture_bench_dataset_converted_externally_to_rlds, weight: 0.1}
  - {name: ucsd_kitchen_dataset_converted_externally_to_rlds, weight: 2.0}
  - {name: austin_sailor_dataset_converted_externally_to_rlds, weight: 1.0}
  - {name: austin_sirius_dataset_converted_externally_to_rlds, weight: 1.0}
  - {name: dlr_edan_shared_control_converted_externally_to_rlds, weight: 1.0}
  - {name: iamlab_cmu_pickup_insert_converted_externally_to_rlds, weight: 1.0}
  - {name: utaustin_mutex, weight: 1.0}
  - {name: berkeley_fanuc_manipulation, weight: 2.0}
  - {name: cmu_stretch, weight: 1.0}
  - {name: bc_z, weight: 0.2}
  - {name: fmb_dataset, weight: 1.0}
  - {name: dobbe, weight: 0.2}
