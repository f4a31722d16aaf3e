"""Use a trained model: load it from its folder, predict with it, evaluate it and export it."""
