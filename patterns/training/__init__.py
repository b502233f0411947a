"""What only a graph with gradients or dropout needs."""
