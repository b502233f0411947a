"""Low-rank adapters (LoRA).

Each layer with one is first respelled as a plain linear of a stand-in weight, so no other pattern needs to know of it.
A late join gives the adapter itself to our op.
"""
