"""Summarises and normalises arrays."""
