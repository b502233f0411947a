"""Reading and editing an ATen graph."""
