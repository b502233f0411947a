"""What Inductor is told, or kept from doing, after the rewrite."""
