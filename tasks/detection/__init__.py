"""An anchor-based, multi-scale object detector."""
