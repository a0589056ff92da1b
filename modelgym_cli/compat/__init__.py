"""Keeps programs working that were written against earlier releases."""
