"""Reads input files and writes outputs safely."""
