"""`python -m fusedops`: compile a Hugging Face model, and show what was fused, how accurately and how fast."""


class UserError(Exception):
    """Something that the user can put right. It is shown as one line, with no traceback."""
