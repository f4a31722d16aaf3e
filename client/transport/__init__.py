"""gRPC: reaching the server, staying with it, and handing its requests to the workload."""
