"""Tuning a language model on chats: reading them, tokenizing them, and the model with its loss."""
