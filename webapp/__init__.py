"""The Django project. It never imports torch."""
