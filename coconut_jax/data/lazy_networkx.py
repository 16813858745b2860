"""NetworkX, imported on first use, since answering a question with a saved run does not need it.

A module that names it in an annotation needs `from __future__ import annotations`.
"""

from typing import TYPE_CHECKING

import lazy_loader

__all__ = ["nx"]

if TYPE_CHECKING:
    import networkx as nx
else:
    nx = lazy_loader.load("networkx")
