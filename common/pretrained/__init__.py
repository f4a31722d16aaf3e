"""Pretrained models: finding one, and making a classifier of it with a new head."""
