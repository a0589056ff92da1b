"""The files that mgym stores, which every later release must open."""
