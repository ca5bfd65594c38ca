"""What the Triton kernels share: `launch` on the host, and on the device `language` and `shares`."""
