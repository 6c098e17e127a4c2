"""What an episode is, and how it is played, scored and credited. No torch, no Django."""
