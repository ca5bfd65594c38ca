"""The short convolution (`chunked_conv`, `recurrent_conv`), in Triton."""
