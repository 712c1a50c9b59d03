"""What a user watches in the terminal."""
