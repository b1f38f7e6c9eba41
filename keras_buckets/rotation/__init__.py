"""Finding and fixing the rotation of scanned pages. Its public face is the command `keras-buckets rotation`."""

# A model's confidence is calibrated so that fewer than 1% of the answers at or above this threshold are wrong.
THRESHOLD = 0.9
