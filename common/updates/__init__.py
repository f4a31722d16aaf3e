"""Model weights and client updates: their flat layout, their checks, and their encoding."""
