from typing import Any

source_digest: str

# The kernels' limits. csrc/native.cpp names the constant behind each.
MAX_HEAD_SIZE: int
MIN_SOFTCAP: float
MAX_SOFTCAP: float
MAX_DECODE_QUERIES: int
PLAN_BLOCK_QUERIES: int
PLAN_BLOCK_KEYS: int
PLAN_BLOCK_WORDS: int
PLAN_BLOCK_BYTES: int
MAX_EXPERTS: int
MAX_CHOSEN: int
MAX_SIBLINGS: int
VECTOR_ELEMENTS: int
MAX_FEW_ROWS: int
MAX_HOPPER_FEW_ROWS: int
MIN_SHORT_ROWS: int
MAX_SHORT_ROWS: int
FLOAT8_STEP: int
SHORT_DEPTH: int
ROTATED_HEAD_SIZES: list[int]
LIBRARY_REACH_BYTES: int
SEEDS: int

def cpu_instruction_set() -> str: ...
def allows_tf32() -> bool: ...
def cpu_takes_long_products() -> bool: ...
def cpu_takes_pair_products() -> bool: ...

class Run:
    def __init__(self, steps: list[Any], inputs: int, slots: int, results: list[int], /) -> None: ...
    @staticmethod
    def has_op(name: str, /) -> bool: ...
    @property
    def replayed_calls(self) -> int: ...
    def execute(self, sizes: list[int], is_profiling: bool, /) -> None: ...

class CacheState:
    directory: str
    hits: int
    compiles: int

def cache_state() -> CacheState: ...

class Card:
    capability: int
    arch: int
    sms: int
    shared_bytes: int
    @staticmethod
    def of_device(index: int, /) -> Card: ...
    @staticmethod
    def typical(capability: int, /) -> Card: ...
    def attention_backward_fits(self, dtype: str, head_size: int, value_size: int, /) -> bool: ...
    def experts_obstacle(self, dtype: str, /) -> str | None: ...
    def attention_obstacle(self, dtype: str, /) -> str | None: ...

class Variant:
    name: str
    shared_bytes: int
    hot: bool
    def source(self, card: Card, /) -> str: ...

def catalog(card: Card, /) -> list[Variant]: ...

class Compiler:
    version: str
    def __init__(self, library_path: str, /) -> None: ...
    @staticmethod
    def of_torch() -> Compiler: ...
    def target_for(self, capability: int, /) -> str: ...
    def log(self, source: str, target: str, /) -> str: ...
    def cached_image(self, source: str, target: str, /) -> bytes: ...
