"""`mgym run`: a file or folder of samples in, and a file of answers out."""
