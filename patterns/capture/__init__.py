"""From Dynamo's or export's graph to ATen, and back."""
