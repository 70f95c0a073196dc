"""The tenants file: what it holds, whom it names, and how it is reloaded."""
