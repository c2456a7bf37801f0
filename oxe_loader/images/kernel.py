"""Chooses the code that does the pixel work."""


def kernel_name() -> str:
    return "numpy"
