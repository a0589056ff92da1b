"""Turns a padded encoder into one that takes several texts in a row."""
