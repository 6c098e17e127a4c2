from uuid import uuid4

from django.contrib.auth.models import AbstractUser
from django.db import models


class User(AbstractUser):
    pass


class Role(models.TextChoices):
    """Each may do all that the ones before it may."""

    VIEWER = "viewer"
    REVIEWER = "reviewer"
    LAUNCHER = "launcher"
    ADMIN = "admin"


class ProjectQuerySet(models.QuerySet["Project"]):
    def open_to(self, user: User, role: Role = Role.VIEWER) -> "ProjectQuerySet":
        enough = Role.values[Role.values.index(role) :]
        return self.filter(memberships__user=user, memberships__role__in=enough)


class Project(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid4)
    name = models.CharField(max_length=200)
    is_local = models.BooleanField(default=False, help_text="The project that `turnlens up` makes.")
    members = models.ManyToManyField(User, through="Membership", related_name="projects")
    created_at = models.DateTimeField(auto_now_add=True)

    objects = ProjectQuerySet.as_manager()

    class Meta:
        ordering = ["-is_local", "created_at"]
        constraints = [
            models.UniqueConstraint(
                fields=["is_local"], condition=models.Q(is_local=True), name="one_local_project"
            )
        ]


class Membership(models.Model):
    project = models.ForeignKey(Project, models.CASCADE, related_name="memberships")
    user = models.ForeignKey(User, models.CASCADE, related_name="memberships")
    role = models.CharField(max_length=16, choices=Role)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "user"], name="one_role_per_project")]


class ApiToken(models.Model):
    user = models.ForeignKey(User, models.CASCADE, related_name="tokens")
    digest = models.CharField(max_length=64, unique=True, help_text="The token itself is never stored.")
    created_at = models.DateTimeField(auto_now_add=True)
