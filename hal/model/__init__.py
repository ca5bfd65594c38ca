"""What a warmup must know of a model: the shapes of its layers on one rank, and how it is served."""
