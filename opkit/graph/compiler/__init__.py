"""The graph compiler: one pass a file, and the program that runs what they leave."""
