"""The pages about episodes."""
