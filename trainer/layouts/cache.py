"""A key-value cache with room to spare. transformers' own copies all that it holds for every new token."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

_GROWTH = 1.25


def growing_cache() -> Cache:
    return Cache(layer_class_to_replicate=_GrowingLayer)


class _GrowingLayer(DynamicLayer):
    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        super().lazy_initialization(key_states, value_states)
        self._rooms = [key_states[:, :, :0], value_states[:, :, :0]]

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        used, new = self.get_seq_length(), (key_states, value_states)
        self._rooms = [_written(room, used, states) for room, states in zip(self._rooms, new, strict=True)]
        self.keys, self.values = (room[:, :, : used + key_states.shape[2]] for room in self._rooms)
        return self.keys, self.values


def _written(room: Tensor, used: int, states: Tensor) -> Tensor:
    """Both are [batch, heads, tokens, width]."""
    batch, heads, count, width = states.shape
    if used + count > room.shape[2]:
        larger = room.new_empty(batch, heads, int(_GROWTH * (used + count)), width)
        larger[:, :, :used] = room[:, :, :used]
        room = larger
    room[:, :, used : used + count] = states
    return room
