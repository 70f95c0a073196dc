"""The manifests that make a cluster a parent or a cell. deploy/cells/ links to them."""

from pathlib import Path
from typing import Any

from meganode.kube.files import documents

PARENT = Path(__file__).with_name("parent.yaml")
CELL = Path(__file__).with_name("cell.yaml")


def parent_objects() -> list[dict[str, Any]]:
    return documents.parse(str(PARENT), PARENT.read_text())


def cell_objects() -> list[dict[str, Any]]:
    return documents.parse(str(CELL), CELL.read_text())
