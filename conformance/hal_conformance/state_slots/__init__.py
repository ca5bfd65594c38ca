"""What the tests of the delta rule and of the convolution share: sequences whose states lie in a pool of slots."""
