"""Training the members: a design and a matrix in, a fit out."""
