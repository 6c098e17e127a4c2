"""Plays groups of episodes with the policy, in lockstep, and scores them."""

import random
from collections.abc import Sequence
from statistics import fmean

from rollouts.environments import Environment
from rollouts.episode import Episode, Group, StopReason, Tokens, TokenSpan
from rollouts.play import Playthrough
from rollouts.scoring import score_episode
from trainer.chat import Chat
from trainer.config import RunConfig
from trainer.events import Emit, TurnsPlayed
from trainer.layouts import Layout
from trainer.sampler import Completion, Prompt, sample


class Player:
    """One episode in play, with the exact tokens that the model has seen."""

    def __init__(self, group: Group, play: Playthrough, chat: Chat, context: int, seed: str) -> None:
        self.group, self.play = group, play
        self.entropies: list[float] = []
        self._chat, self._context = chat, context
        self._rng = random.Random(seed)
        self._tokens = play.episode.tokens = Tokens(
            ids=chat.opening(play.episode.messages, play.episode.tools)
        )
        if len(self._tokens.ids) >= context:
            play.stop(StopReason.CONTEXT_LIMIT)

    def prompt(self, max_new_tokens: int) -> Prompt:
        room = self._context - len(self._tokens.ids)
        return Prompt(self._tokens.ids, min(max_new_tokens, room), self._rng, self._is_complete)

    def take(self, completion: Completion) -> None:
        ids = self._tokens.ids
        turn = len(self.play.episode.turns)
        self._tokens.spans.append(TokenSpan(turn=turn, start=len(ids), logprobs=completion.logprobs))
        ids += completion.ids
        self.entropies += completion.entropies
        replies = self.play.take_turn(self._chat.decode(completion.ids), cut_off=completion.cut_off)
        if self.play.over:
            return
        continuation = self._chat.continuation(ids[-1], replies)
        if len(ids) + len(continuation) >= self._context:
            self.play.stop(StopReason.CONTEXT_LIMIT)
        else:
            ids += continuation

    def newest_turn(self) -> Episode:
        """Not yet sealed, even if it is over: that comes with its scores."""
        episode = self.play.episode
        opening = {"messages": episode.messages, "tools": episode.tools} if len(episode.turns) == 1 else {}
        return Episode(id=episode.id, turns=episode.turns[-1:]).model_copy(update=opening)

    def _is_complete(self, ids: list[int]) -> bool:
        if ids[-1] in self._chat.stop_ids:
            return True
        # Stop strings end in `>`. Decoding the whole turn after every token would be quadratic.
        return ">" in self._chat.decode(ids[-1:]) and self.play.ends_turn(self._chat.decode(ids))


class Collector:
    def __init__(
        self,
        config: RunConfig,
        environment: Environment,
        chat: Chat,
        layout: Layout,
        context: int,
        emit: Emit,
    ) -> None:
        self._config, self._environment = config, environment
        self._chat, self._layout, self._context = chat, layout, context
        self._emit = emit

    def fill(self, groups: Sequence[Group], size: int, temperature: float, seed: str) -> float:
        """Give each group `size` scored episodes. Returns the mean entropy of the tokens sampled."""
        players = [self._join(group, f"{seed}/{group.task.id}/{n}") for group in groups for n in range(size)]
        width = self._config.sampling.parallel_episodes
        for start in range(0, len(players), width):
            self._play(players[start : start + width], temperature)
        for player in players:
            episode = player.play.episode
            episode.scores = score_episode(
                player.group.task, episode, self._environment, self._config.rewards
            )
            if episode.tokens:
                episode.tokens.pieces = self._chat.pieces(episode.tokens.ids)
        return fmean([entropy for player in players for entropy in player.entropies] or [0.0])

    def _join(self, group: Group, seed: str) -> Player:
        play = Playthrough(group.task, self._environment, self._chat.dialect, self._config.limits)
        group.episodes.append(play.episode)
        return Player(group, play, self._chat, self._context, seed)

    def _play(self, players: Sequence[Player], temperature: float) -> None:
        decoder = self._layout.decoder()
        limit = self._config.sampling.max_new_tokens
        while active := {key: player for key, player in enumerate(players) if not player.play.over}:
            prompts = {key: player.prompt(limit) for key, player in active.items()}
            for key, completion in sample(decoder, prompts, temperature).items():
                active[key].take(completion)
            self._announce(list(active.values()))

    def _announce(self, players: Sequence[Player]) -> None:
        groups = {player.group.id: player.group.model_copy(update={"episodes": []}) for player in players}
        for player in players:
            groups[player.group.id].episodes.append(player.newest_turn())
        self._emit(TurnsPlayed(groups=list(groups.values())))
