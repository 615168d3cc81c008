"""Runs another library's steps in Lockstep's loop, and with that makes a task of a Keras model."""
