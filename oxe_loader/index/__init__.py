"""The memory-mapped index, in three cached layers: scans of parts, a recipe's table, and the usable frames."""
