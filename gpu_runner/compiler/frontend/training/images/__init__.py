"""What training changes in the graphs of convolutional networks: BatchNorm, pooling, and the layout of saved images."""
