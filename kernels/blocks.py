"""The arithmetic of block sizes. Triton's own takes microseconds a call, which launches feel."""


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()
