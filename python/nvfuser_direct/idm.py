"""Which axes of a fusion stand for one another."""

from nvfuser._C import DisjointValSets, IdModel, ValGraph

__all__ = ["DisjointValSets", "IdModel", "ValGraph"]
