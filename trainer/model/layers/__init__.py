"""Keras layers that need special care."""
