"""Starting from weights that exist: which of them are loaded, frozen, or learn at their own rate."""
