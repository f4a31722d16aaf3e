"""Tables: reading them, agreeing on their schema, and turning their rows into features."""
