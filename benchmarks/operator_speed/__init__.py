"""Times every operator that the compiler lowers against the faster of eager and Inductor."""
