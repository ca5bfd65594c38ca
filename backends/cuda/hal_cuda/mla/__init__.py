"""Multi-head latent attention, made of the Triton kernels in `hal_cuda.attention`."""
