"""Simulators: evaluating policies in them, and recording demonstrations from them."""
