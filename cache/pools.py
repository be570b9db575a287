"""The pages' bytes: one array for each state, indexed by page number."""

import mlx.core as mx

from .arrays import evaluate
from .layout import Group, Layout
from .pages import Resize


class Pools:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.arrays = {
            member: _blank(group, 1) for group in layout.groups for member in group.members
        }
        evaluate(self.arrays)

    def resize(self, order: Resize) -> None:
        """Carry out `order`, one array at a time so that the extra memory is one layer's."""
        mx.synchronize()  # Kernels write the pools behind MLX's back; let them finish.
        group = self.layout.groups[order.group]
        capacity = max(order.capacity, 1)  # A kernel cannot take an empty array.
        sources = list(range(capacity))
        for old, new in order.moves.items():
            sources[new] = old
        for member in group.members:
            pool = self.arrays[member]
            if capacity > pool.shape[0]:
                pool = mx.concatenate([pool, _blank(group, capacity - pool.shape[0])])
            else:
                pool = pool[mx.array(sources)]  # A slice would keep the whole buffer alive.
            evaluate(pool)
            self.arrays[member] = pool
            mx.clear_cache()


def _blank(group: Group, pages: int) -> mx.array:
    return mx.zeros((pages, *group.page_shape), getattr(mx, group.state.dtype))
