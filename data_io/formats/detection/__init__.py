"""Annotation formats that give boxes or outlines."""
