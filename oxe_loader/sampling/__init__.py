"""From a position of the stream to a frame: integer arithmetic, with no I/O and no state.

Checkpoints store positions, so the order that a seed gives here must never change.
"""
