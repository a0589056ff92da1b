"""Samples in, answers out: the stages of `Pipeline`."""
