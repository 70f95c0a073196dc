"""Runs the parent's Deployments in the cells. Only controller, reconciler, history and survey do I/O."""
