"""The client's side of gRPC: connecting to the server, reconnecting, and exchanging messages."""
