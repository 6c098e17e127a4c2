from uuid import uuid4

from django.db import models

from webapp.accounts.models import Project, User
from webapp.transcripts.models import Episode


class Label(models.Model):
    project = models.ForeignKey(Project, models.CASCADE, related_name="labels", db_index=False)
    key = models.SlugField(db_index=False)
    name = models.CharField(max_length=100)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "key"], name="label_key_in_project")]


class AnnotationQuerySet(models.QuerySet["Annotation"]):
    def standing(self) -> "AnnotationQuerySet":
        return self.filter(retracted_at=None)


class Annotation(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid4)
    project = models.ForeignKey(Project, models.CASCADE, related_name="annotations")
    episode = models.ForeignKey(Episode, models.CASCADE, related_name="annotations")
    turn = models.IntegerField(null=True, help_text="Null when it is about the whole episode.")
    label = models.ForeignKey(Label, models.RESTRICT, null=True, related_name="annotations")
    comment = models.TextField(blank=True)
    author = models.ForeignKey(User, models.PROTECT, related_name="annotations")
    created_at = models.DateTimeField(auto_now_add=True)
    retracted_at = models.DateTimeField(null=True)

    objects = AnnotationQuerySet.as_manager()

    class Meta:
        ordering = ["created_at"]
