"""What a warmup and tuning must know of a model: its layers on one rank, how it is served, and the calls it makes."""
