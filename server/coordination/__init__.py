"""Track the connected clients, choose those that train in a round, and collect their replies."""
