"""PULSESync: bit-exact, hash-checked patches between two versions of a set of tensors."""
