"""What a client keeps to itself: its own terms, its masks, and what it may tell."""
