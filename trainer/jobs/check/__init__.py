"""Rehearsing a job on this machine's CPU, before any hardware is rented for it."""
