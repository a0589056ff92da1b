"""Graphs, checkpoints and stand-ins that the tests share."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
