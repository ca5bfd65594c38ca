"""The promise of `warmup`: serving the model then compiles nothing."""
