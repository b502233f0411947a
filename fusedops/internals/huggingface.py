"""transformers, from 5.17 to 5.27."""

from typing import Any


def compile_on_every_device(compile_config: Any) -> None:
    """`generate` compiles for a CPU only when told so."""
    compile_config._compile_all_devices = True
