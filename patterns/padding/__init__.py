"""skip_padding: gather a batch's real rows once, work on those alone, and spread them out again only at the end."""

from fusedops.patterns.padding.pack import skip_padding

__all__ = ["skip_padding"]
