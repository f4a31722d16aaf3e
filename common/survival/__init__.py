"""The concordance index and the Kaplan-Meier curve, which accompany a Cox regression."""
