"""Computes the CRC-32 of joined pieces from their own. zlib's `crc32_combine` needs Python 3.15."""

from collections.abc import Callable
from functools import cache


def crc32_combine(first_crc: int, second_crc: int, second_size: int) -> int:
    """The CRC-32 of two pieces in a row, the second of which has `second_size` bytes."""
    crc, power = first_crc, 1 << 23  # x to the 8th, which shifts by one byte
    while crc and second_size:
        crc = _multiply(crc, power) if second_size & 1 else crc
        power, second_size = _multiply(power, power), second_size >> 1
    return crc ^ second_crc


@cache
def crc32_combiner(second_size: int) -> Callable[[int, int], int]:
    """Returns `crc32_combine` for one size, made fast by a table for each byte of the first CRC."""
    factor = crc32_combine(1 << 31, 0, second_size)
    a, b, c, d = ([_multiply(byte << at, factor) for byte in range(256)] for at in (0, 8, 16, 24))

    def combine(first: int, second: int) -> int:
        return a[first & 255] ^ b[first >> 8 & 255] ^ c[first >> 16 & 255] ^ d[first >> 24] ^ second

    return combine


def _multiply(left: int, right: int) -> int:
    """Multiplies modulo CRC-32's polynomial, in its bit order: the top bit is the constant term."""
    product = 0
    for bit in reversed(range(32)):
        product ^= right if left >> bit & 1 else 0
        right = (right >> 1) ^ (0xEDB88320 if right & 1 else 0)
    return product
