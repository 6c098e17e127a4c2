from django.db import transaction
from django.utils import timezone

from rollouts.errors import Refusal
from webapp.accounts.models import User
from webapp.cleaning import clean_text
from webapp.live.actions import announce
from webapp.review.models import Annotation
from webapp.transcripts.models import Episode

REWARD_HACKING = "reward-hacking"
MAX_NOTE = 10_000


@transaction.atomic
def flag(episode: Episode, author: User, note: str, turn: int | None = None) -> Annotation:
    """Label an episode, or one of its turns, as reward hacking. A form sent twice makes one flag."""
    if len(note) > MAX_NOTE:
        raise Refusal(f"The note is longer than {MAX_NOTE:,} characters.")
    if turn is not None and not episode.turns.filter(index=turn).exists():
        raise Refusal(f"This episode has no turn {turn + 1}.")
    # First, since it takes the run's lock, which keeps two identical requests apart.
    announce(episode.run_id, "annotation", episode.id)
    label, _ = episode.project.labels.get_or_create(key=REWARD_HACKING, defaults={"name": "Reward hacking"})
    comment = clean_text(note).replace("\r\n", "\n").strip()
    return Annotation.objects.standing().get_or_create(
        project=episode.project, episode=episode, turn=turn, label=label, comment=comment, author=author
    )[0]


@transaction.atomic
def retract(annotation: Annotation) -> None:
    Annotation.objects.standing().filter(id=annotation.id).update(retracted_at=timezone.now())
    announce(annotation.episode.run_id, "annotation", annotation.episode_id)
