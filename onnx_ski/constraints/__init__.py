"""Rules between outputs: which answers they allow, and the nodes that serve the best of those."""
