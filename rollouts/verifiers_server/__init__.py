"""Serves an environment of the verifiers library to runs. Only this package imports that library.

verifiers owns the loop, and calls a model over HTTP. Here that call is held open while the run's policy takes
the turn, so a run samples as it always does, and needs none of that library's pins.
"""
