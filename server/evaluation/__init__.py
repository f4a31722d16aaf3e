"""Score the global model, read the resulting metrics, and give hints when training goes badly."""
