"""Gene sets, intervals, motifs and fragments."""
