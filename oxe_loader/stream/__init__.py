"""The engine: positions in, blocks of finished samples out, read ahead and decoded on threads. It needs no torch."""
