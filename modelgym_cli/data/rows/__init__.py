"""Reads the rows of a text data set: plain lines, JSON, tables, Parquet or standard input."""

from modelgym_cli.data.rows.reading import TEXT_SUFFIXES, read_rows
from modelgym_cli.data.rows.row import BlankTextError, ClassLabel, Row

__all__ = ["TEXT_SUFFIXES", "BlankTextError", "ClassLabel", "Row", "read_rows"]
