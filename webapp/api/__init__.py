"""The HTTP API under /api/v1. It calls the same actions as the pages."""
