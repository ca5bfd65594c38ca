"""The delta rule of KDA and Gated DeltaNet (`chunked_kda`, `recurrent_kda`), in Triton."""
