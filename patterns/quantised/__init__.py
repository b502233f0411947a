"""Layers with 8-bit operands.

`layers` spells each as a plain linear of widened operands, on which every other pattern works as ever. At the end
`products` hands the 8-bit numbers themselves to our ops, and `rounding` has the norms write them.
"""
