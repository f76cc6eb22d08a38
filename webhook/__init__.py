"""The admission webhook: a review in, a patch or a verdict out."""
