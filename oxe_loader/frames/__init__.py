"""From usable frames to the numbers of a sample: options, statistics, normalisation, windows and chunks."""
