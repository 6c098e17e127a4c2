"""Reports turns as they end, a few times a second rather than one by one."""

import threading
from uuid import UUID

from rollouts.episode import Group
from trainer.events import Emit, TurnsPlayed
from trainer.player import Player

_GATHER_SECONDS = 0.2


class TurnFeed:
    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._lock = threading.Lock()
        self._waiting: dict[UUID, Group] = {}

    def add(self, player: Player) -> None:
        with self._lock:
            if not self._waiting:
                threading.Timer(_GATHER_SECONDS, self.flush).start()
            group = self._waiting.setdefault(
                player.group.id, player.group.model_copy(update={"episodes": []})
            )
            group.episodes.append(player.newest_turn())

    def flush(self) -> None:
        with self._lock:
            if self._waiting:
                self._emit(TurnsPlayed(groups=list(self._waiting.values())))
            self._waiting = {}
