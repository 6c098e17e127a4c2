from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Server",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=100, unique=True)),
                ("urls", models.JSONField(help_text="One for each replica.")),
                (
                    "key",
                    models.TextField(
                        blank=True, help_text="Goes to the trainer on its stdin, and nowhere else."
                    ),
                ),
            ],
            options={
                "ordering": ["name"],
            },
        ),
    ]
