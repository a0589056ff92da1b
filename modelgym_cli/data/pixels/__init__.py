"""The parts of image preprocessing: decoding, geometry, and what each type of processor does."""
