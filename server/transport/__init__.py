"""gRPC: the port, who may call it, and each client's stream."""
