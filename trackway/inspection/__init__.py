"""What `trackway inspect` finds in an RLDS dataset. It only reads, and needs no TensorFlow."""
