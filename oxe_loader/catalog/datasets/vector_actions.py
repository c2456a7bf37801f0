"""Open X-Embodiment datasets whose action is one vector for one arm."""

from __future__ import annotations

from oxe_loader.catalog.columns import Constant, Stored
from oxe_loader.catalog.datasets.entry import (
    ACTION,
    EXTERNAL,
    GAP,
    MOTION_AND_OPENNESS,
    NO_STATE,
    ONE_CAMERA,
    POSE_AND_GRIPPER,
    STATE,
    WITH_WRIST,
    clipped,
    entry,
    euler,
    inverted,
    observed,
    zeros,
)

POSE_KEYS = "eef_state 0 gripper_state"
TRANSLATION_ONLY = (ACTION[:3], zeros(3), ACTION[-1])
ONE_ANGLE = (ACTION[:4], zeros(2), ACTION[-1])
WITHOUT_END_FLAG = (ACTION[:-1],)
NUMBERED_CAMERAS = {"primary": "image_1", "secondary": "image_2"}
NUMBERED_DEPTH = {"primary": "depth_1", "secondary": "depth_2"}

SAILOR = entry(
    f"austin_sailor_dataset{EXTERNAL}", "SAILOR; gripper inverted", WITH_WRIST,
    MOTION_AND_OPENNESS, [STATE], "state", state_encoding="POS_QUAT",
)  # fmt: skip
PR2 = entry(
    f"utokyo_pr2_opening_fridge{EXTERNAL}", "PR2; end flag removed", ONE_CAMERA,
    WITHOUT_END_FLAG, POSE_AND_GRIPPER, POSE_KEYS, stored_width=8,
)  # fmt: skip

ENTRIES = [
    entry(
        "language_table", "Language Table; planar motion, gripper always open", {"primary": "rgb"},
        [ACTION, zeros(4), Constant(1, 1.0)], [observed("effector_translation"), zeros(6)],
        "effector_translation 0 0 0 0 0 0", stored_width=2, instruction="observation/instruction", code_points=True,
        doubt="Each byte of the instruction is read as a character, which garbles text that is not ASCII.",
    ),
    entry(
        f"stanford_kuka_multimodal_dataset{EXTERNAL}", "Kuka with depth; no rotation", ONE_CAMERA,
        TRANSLATION_ONLY, [observed("ee_position"), observed("ee_orientation"), zeros(1)],
        "ee_position ee_orientation 0", state_encoding="POS_QUAT", stored_width=4, depth={"primary": "depth_image"},
    ),
    entry(
        f"nyu_rot_dataset{EXTERNAL}", "ROT; action as stored", ONE_CAMERA, [ACTION[:7]], POSE_AND_GRIPPER, POSE_KEYS,
        doubt="By the TFDS catalog, a gripper of 1 is closed.",
    ),
    entry(
        f"stanford_hydra_dataset{EXTERNAL}", "HYDRA; gripper inverted", WITH_WRIST,
        [ACTION[:6], inverted(ACTION[-1])], [STATE[:3], STATE[7:10], GAP, STATE[-3]], POSE_KEYS,
        bgr=["image", "wrist_image"],
    ),
    entry(
        f"austin_buds_dataset{EXTERNAL}", "BUDS; gripper inverted, joint state", WITH_WRIST,
        MOTION_AND_OPENNESS, [STATE[:8]], "state", state_encoding="JOINT",
    ),
    entry(
        "utaustin_mutex", "MUTEX; gripper inverted, joint state", WITH_WRIST,
        MOTION_AND_OPENNESS, [STATE[:8]], "state", state_encoding="JOINT", bgr=["image", "wrist_image"],
    ),
    entry(
        f"nyu_franka_play_dataset{EXTERNAL}", "Franka play; the end effector's part of the action",
        {"primary": "image", "secondary": "image_additional_view"},
        [ACTION[-8:-2], clipped(ACTION[-2])], [STATE[-6:], zeros(2)], "eef_state 0 0", stored_width=15,
        depth={"primary": "depth", "secondary": "depth_additional_view"},
    ),
    entry(
        f"maniskill_dataset{EXTERNAL}", "ManiSkill; action as stored", WITH_WRIST,
        [ACTION], [observed("tcp_pose"), STATE[7]], "tcp_pose gripper_state", state_encoding="POS_QUAT",
        depth={"primary": "depth", "wrist": "wrist_depth"},
        doubt="The gripper runs from -1 (closed) to 1. Rotation stays axis-angle.",
    ),
    entry(
        f"furniture_bench_dataset{EXTERNAL}", "FurnitureBench; quaternion to Euler angles", WITH_WRIST,
        [ACTION[:3], euler(ACTION[3:7]), inverted(clipped(ACTION[-1]))], [STATE[:7], STATE[-1]], "state",
        state_encoding="POS_QUAT", stored_width=8,
    ),
    entry(
        f"cmu_franka_exploration_dataset{EXTERNAL}", "Franka exploration; no state", {"primary": "highres_image"},
        WITHOUT_END_FLAG, [zeros(8)], NO_STATE, state_encoding="NONE", stored_width=8,
    ),
    entry(
        f"ucsd_kitchen_dataset{EXTERNAL}", "Kitchen; end flag removed, joint state", ONE_CAMERA,
        WITHOUT_END_FLAG, [STATE[:7], zeros(1)], "joint_state 0", state_encoding="JOINT", stored_width=8,
    ),
    entry(
        f"ucsd_pick_and_place_dataset{EXTERNAL}", "Pick and place; no rotation", ONE_CAMERA,
        TRANSLATION_ONLY, POSE_AND_GRIPPER, POSE_KEYS, stored_width=4,
    ),
    SAILOR,
    SAILOR.named(
        f"austin_sirius_dataset{EXTERNAL}", summary="Sirius; gripper inverted",
        doubts=("By the TFDS catalog, the state is seven joint angles and the gripper, not a pose.",),
    ),
    PR2,
    PR2.named(f"utokyo_pr2_tabletop_manipulation{EXTERNAL}"),
    entry(
        f"utokyo_xarm_pick_and_place{EXTERNAL}", "xArm; action as stored",
        {"primary": "image", "secondary": "image2", "wrist": "hand_image"},
        [ACTION], [observed("end_effector_pose"), zeros(2)], "end_effector_pose 0 0",
    ),
    entry(
        f"utokyo_xarm_bimanual{EXTERNAL}", "Two xArms, of which only the right is used", ONE_CAMERA,
        [ACTION[-7:]], [observed("pose_r"), zeros(2)], "pose_r 0 0", stored_width=14,
    ),
    entry(
        "robo_net", "RoboNet; one angle", {"primary": "image", "secondary": "image1"},
        ONE_ANGLE, [STATE[:4], zeros(2), GAP, STATE[-1]], POSE_KEYS, stored_width=5, verified=False,
        doubt="The one stored angle lands in the roll slot.",
    ),
    entry(
        f"kaist_nonprehensile{EXTERNAL}", "Nonprehensile manipulation; no gripper", ONE_CAMERA,
        [ACTION[:6], zeros(1)], [STATE[-7:], zeros(1)], "state 0", state_encoding="POS_QUAT", stored_width=20,
        doubt="Rotation stays axis-angle.",
    ),
    entry(
        f"stanford_mask_vit{EXTERNAL}", "MaskViT; one angle", ONE_CAMERA,
        ONE_ANGLE, [observed("end_effector_pose")[:4], zeros(2), GAP, observed("end_effector_pose")[-1]], POSE_KEYS,
        stored_width=5, doubt="Yaw lands in the roll slot. The gripper stays -1 open, +1 closed.",
    ),
    entry(f"tokyo_u_lsmo{EXTERNAL}", "LSMO; action as stored", ONE_CAMERA, [ACTION], POSE_AND_GRIPPER, POSE_KEYS),
    entry(
        f"dlr_sara_pour{EXTERNAL}", "SARA pouring; action as stored", ONE_CAMERA,
        [ACTION], [STATE, zeros(2)], "state 0 0",
    ),
    entry(
        f"dlr_sara_grid_clamp{EXTERNAL}", "SARA grid clamp; action as stored", ONE_CAMERA,
        [ACTION], [STATE[:6], zeros(2)], "state 0 0",
    ),
    entry(
        f"dlr_edan_shared_control{EXTERNAL}", "EDAN; gripper inverted", ONE_CAMERA,
        [ACTION[:6], inverted(ACTION[-1])], [STATE, zeros(1)], "state 0",
        doubt="The state's zero comes after the seventh value, where other datasets have it before.",
    ),
    entry(
        f"asu_table_top{EXTERNAL}", "Table top; action as stored", ONE_CAMERA,
        [ACTION], [Stored("ground_truth_states/EE"), GAP, STATE[-1]], POSE_KEYS,
    ),
    entry(
        f"stanford_robocook{EXTERNAL}", "RoboCook; action as stored", NUMBERED_CAMERAS,
        [ACTION], POSE_AND_GRIPPER, POSE_KEYS, depth=NUMBERED_DEPTH,
    ),
    entry(
        "imperialcollege_sawyer_wrist_cam", "Sawyer; the state is the gripper alone", WITH_WRIST,
        WITHOUT_END_FLAG, [zeros(7), STATE], "0 0 0 0 0 0 0 state", state_encoding="NONE", stored_width=8,
    ),
    entry(
        f"iamlab_cmu_pickup_insert{EXTERNAL}", "Pick up and insert; quaternion to Euler angles", WITH_WRIST,
        [ACTION[:3], euler(ACTION[3:7]), ACTION[7]], [STATE[:8]], "joint_state gripper_state",
        state_encoding="JOINT", stored_width=8,
        doubt="By the TFDS catalog the action is a pose, yet it is treated as a change of pose.",
    ),
    entry(
        "uiuc_d3field", "D3Fields; translation only, no state", NUMBERED_CAMERAS,
        [ACTION, zeros(4)], [zeros(8)], NO_STATE, state_encoding="NONE", stored_width=3, depth=NUMBERED_DEPTH,
    ),
    entry(
        "berkeley_fanuc_manipulation", "Fanuc; the gripper comes from the state", WITH_WRIST,
        [ACTION, inverted(STATE[6])], [STATE[:6], zeros(1), STATE[6]], "joint_state 0 gripper_state",
        state_encoding="JOINT", stored_width=6, bgr=["image", "wrist_image"],
    ),
    entry(
        "cmu_playing_with_food", "Playing with food; quaternion to Euler angles",
        {"primary": "image", "wrist": "finger_vision_1"},
        [ACTION[:3], euler(ACTION[3:7]), ACTION[-1]], [STATE, zeros(2)], "state 0 0", stored_width=8,
        doubt="By its builder, the state is six force readings, and the action is a pose rather than a change of pose.",
    ),
    entry(
        "cmu_play_fusion", "PlayFusion; joint state", ONE_CAMERA,
        [ACTION[:3], ACTION[-4:]], [STATE], "state", state_encoding="JOINT", stored_width=9,
        doubt="By the TFDS catalog, the rotation slots hold two quaternion components and the gripper, "
        "and the gripper slot holds the end flag.",
    ),
    entry(
        "cmu_stretch", "Stretch; end flag removed", ONE_CAMERA,
        WITHOUT_END_FLAG, [STATE[:3], zeros(3), GAP, STATE[-1]], POSE_KEYS, stored_width=8,
    ),
    entry(
        "fmb_dataset", "FMB; action as stored",
        {"primary": "image_side_1", "secondary": "image_side_2", "wrist": "image_wrist_1"},
        [ACTION], [observed("eef_pose"), observed("state_gripper_pose")], "proprio",
        depth={"primary": "image_side_1_depth", "secondary": "image_side_2_depth", "wrist": "image_wrist_1_depth"},
        version="1.0.0", other_names=("fmb",), doubt="The pose is 7 wide, though declared as Euler angles.",
    ),
    entry(
        "dobbe", "Dobb-E; its wrist camera is the primary one", {"primary": "wrist_image"},
        [ACTION], [STATE], "proprio", version="0.0.1",
    ),
]  # fmt: skip
