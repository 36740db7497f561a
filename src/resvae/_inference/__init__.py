"""What the cells are: factors, samples, pseudobulks and comparisons."""
