"""Turns a padded encoder into one that takes several texts in a row. Start at `encoder.py`.

Content is a tensor that depends on what the texts say. A side tensor depends only on the mask or on the inputs' shape,
as positions and attention masks do. The trunk works on each token alone, or by attention, so it can run on packed rows
once its side tensors are replaced. The head pools a text's tokens, so it is given one text to a row again.
"""
