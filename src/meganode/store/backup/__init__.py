"""Backups, and the data directories and tenants that are made from a backup or from another store."""
