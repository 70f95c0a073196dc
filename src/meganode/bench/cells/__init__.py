"""`meganode bench cells`: one gang over many cells, and what their parent needs."""
