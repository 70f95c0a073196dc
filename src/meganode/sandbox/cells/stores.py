"""Which store the parent and each cell keep their objects in, and how programs connect to it.

Each has a store of its own, on a Unix socket in its directory. Nothing else in this package decides that.
"""

from dataclasses import replace

from meganode.sandbox.sandbox import Sandbox
from meganode.sandbox.settings import Settings


def with_store(settings: Settings) -> Settings:
    """Given the settings of the parent or of one cell. The parent holds no nodes, and needs no shards."""
    return replace(settings, store_url=None, store_shards=settings.store_shards and settings.cell is not None)


def access_to(cell: Sandbox) -> str:
    """How the parent reaches a cell that has no kube-apiserver, as `--store` takes it."""
    return cell.components.stores
