"""The stages of program discovery that need no torch."""
