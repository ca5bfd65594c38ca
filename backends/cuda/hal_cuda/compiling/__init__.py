"""What both compilers share: the one way to a compiled kernel, the cache on disk, and the processes that fill it."""
