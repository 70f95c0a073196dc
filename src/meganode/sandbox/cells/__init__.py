"""`up --cells`: a parent, and cells that are each a sandbox of their own, in one process."""
