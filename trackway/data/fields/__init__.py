"""Maps stored values to model vectors, and back."""
