"""Graph -> lazy tensors -> loop nests. Plain data in and out: no torch, and nothing about any one DSL."""
