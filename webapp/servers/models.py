from django.db import models


class Server(models.Model):
    name = models.CharField(max_length=100, unique=True)
    urls = models.JSONField(help_text="One for each replica.")
    key = models.TextField(blank=True, help_text="Goes to the trainer on its stdin, and nowhere else.")

    class Meta:
        ordering = ["name"]
