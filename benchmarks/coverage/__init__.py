"""Simulates review queues over known populations, and checks that the 95% intervals hold the true values."""
