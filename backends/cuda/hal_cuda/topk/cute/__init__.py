"""The device code of `cooperative` and `persistent`. Start reading at `kernel`."""
