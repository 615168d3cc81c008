"""Seeing the steps that go wrong, and skipping their updates."""
