version: 1
description: As in OpenVLA-OFT
datasets:
  - {name: aloha1_put_X_into_pot_300_demos, weight: 1.0}
