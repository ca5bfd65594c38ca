"""What the CuTe DSL kernels share. Importing anything below imports that compiler."""
