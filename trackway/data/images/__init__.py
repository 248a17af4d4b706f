"""Decodes, crops and colours pixels."""
