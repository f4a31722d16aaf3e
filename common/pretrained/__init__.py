"""Find a pretrained model, and turn it into a classifier with a new head."""
