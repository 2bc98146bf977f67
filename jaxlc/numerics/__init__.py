"""Random numbers, small-matrix algebra and matrix flows, laid out for speed."""
