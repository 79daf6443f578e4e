"""Where the time and the bytes go."""
