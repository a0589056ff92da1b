"""Scores answers against labels, by each task's own metric."""
