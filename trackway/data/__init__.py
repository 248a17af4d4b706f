"""Stored datasets and the batches drawn from them. NumPy, numba and OpenCV only."""
