"""Who is there, who is asked, and what happens: membership, exchanges, schedules and events."""
