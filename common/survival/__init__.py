"""Survival analysis besides the Cox fit: the concordance index and the Kaplan-Meier curve."""
