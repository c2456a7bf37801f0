"""RLDS datasets as TFDS lays them out, read and written without TensorFlow."""
