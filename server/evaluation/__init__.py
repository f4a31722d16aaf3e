"""How good the global model is: scores on the test set and on holdouts, and hints."""
