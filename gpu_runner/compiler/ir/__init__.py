"""The intermediate representation: scalar expressions, index polynomials, lazy tensors and loop nests."""
