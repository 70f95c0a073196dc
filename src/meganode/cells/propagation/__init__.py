"""Keeps in each cell the copies that the workloads of the parent want there, and no others."""
