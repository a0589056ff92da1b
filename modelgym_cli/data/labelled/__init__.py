"""Reads samples together with their right answers."""
