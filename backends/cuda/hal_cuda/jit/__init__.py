"""What the Triton kernels share: `arguments` and `launch` on the host, and on the device `language` and `shares`."""
