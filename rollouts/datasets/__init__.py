"""Datasets of tasks and passages: users' files and the built-in ones, all read as tables."""
