"""Finds out which of the user's nodes a build failed on, and which flags get past it."""
