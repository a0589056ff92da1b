"""`mgym eval`: scores the source and a candidate on labelled data.

`run.py` is the outline. `models.py` opens the two models, and a `Scorer` for their task lines answers up with labels.
"""
