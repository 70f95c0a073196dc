"""A parent's answers to a parent above it, which make a tree of cells."""
