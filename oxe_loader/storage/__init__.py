"""Local and remote byte access."""
