"""Jobs that are applied to the parent: a gang across cells, and any other Job in one cell."""
