"""Writing to caches. Device code lives apart, so that declaring a kernel imports no compiler."""
