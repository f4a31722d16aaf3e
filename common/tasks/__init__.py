"""What is learnt: the model, the loss and the scores, and where the data comes from."""
