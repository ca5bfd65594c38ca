"""The delta rule's prefill for Hopper, in the CuTe DSL: `prepare` for all parts at once, and then `scan`."""
