"""A fast, resumable PyTorch loader for Open X-Embodiment and LeRobot robot data."""
