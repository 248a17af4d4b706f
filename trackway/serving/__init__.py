"""A policy behind openpi's websocket protocol, and a client that hides its latency."""
