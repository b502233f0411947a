"""The matchers of linear layers and their loss, and the joins that make a linear op."""
