"""The torch side: datasets, the DataLoader, checkpoints and processors."""
