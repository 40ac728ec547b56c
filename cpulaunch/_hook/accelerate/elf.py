"""Builds an x86-64 shared library whose functions all return 1, since compute nodes often have no compiler."""

from __future__ import annotations

import struct

_PAGE = 0x1000
_HEADER, _SEGMENT, _SYMBOL, _TAG = map(struct.Struct, ("<16sHHIQQQIHHHHHH", "<IIQQQQQQ", "<IBBHQQ", "<qQ"))
_IDENTITY = b"\x7fELF\x02\x01\x01"  # 64 bits, little-endian, version 1
_ET_DYN, _EM_X86_64 = 3, 62
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_READ_EXECUTE, _READ_WRITE = 5, 6
_DT_NULL, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 0, 4, 5, 6, 10, 11
_GLOBAL_FUNCTION, _ANY_SECTION = 0x12, 1
_RETURN_ONE = bytes.fromhex("f30f1efa b801000000 c3")  # endbr64; mov eax, 1; ret
_SEGMENTS, _TAGS = 4, 6


def library_returning_one(names: tuple[str, ...]) -> bytes:
    count = len(names) + 1  # the first symbol is the null one
    strings = "\0".join(("", *names, "")).encode()
    # One hash bucket, whose chain runs from the last symbol to the first.
    hashes = struct.pack(f"<{count + 3}I", 1, count, count - 1, 0, *range(count - 1))

    tags_at = _HEADER.size + _SEGMENTS * _SEGMENT.size
    symbols_at = tags_at + _TAGS * _TAG.size
    hashes_at = symbols_at + count * _SYMBOL.size
    strings_at = hashes_at + len(hashes)
    code_at = strings_at + len(strings)
    size = code_at + len(_RETURN_ONE)
    copy_at = (size // _PAGE + 1) * _PAGE

    def segment(kind: int, rights: int, offset: int, address: int, length: int) -> bytes:
        return _SEGMENT.pack(kind, rights, offset, address, address, length, length, _PAGE if kind == _PT_LOAD else 8)

    def symbol(name: str) -> bytes:
        name_at = strings.index(f"\0{name}\0".encode()) + 1
        return _SYMBOL.pack(name_at, _GLOBAL_FUNCTION, 0, _ANY_SECTION, code_at, len(_RETURN_ONE))

    tags = {
        _DT_HASH: hashes_at,
        _DT_STRTAB: strings_at,
        _DT_SYMTAB: symbols_at,
        _DT_STRSZ: len(strings),
        _DT_SYMENT: _SYMBOL.size,
        _DT_NULL: 0,
    }
    sizes = (_HEADER.size, _SEGMENT.size, _SEGMENTS, 0, 0, 0)
    parts = [
        _HEADER.pack(_IDENTITY, _ET_DYN, _EM_X86_64, 1, 0, _HEADER.size, 0, 0, *sizes),
        segment(_PT_LOAD, _READ_EXECUTE, 0, 0, size),
        # The same bytes once more, since the loader writes to the tags.
        segment(_PT_LOAD, _READ_WRITE, 0, copy_at, size),
        segment(_PT_DYNAMIC, _READ_WRITE, tags_at, copy_at + tags_at, _TAGS * _TAG.size),
        segment(_PT_GNU_STACK, _READ_WRITE, 0, 0, 0),  # without it, the stack would become executable
        *(_TAG.pack(*tag) for tag in tags.items()),
        bytes(_SYMBOL.size),
        *map(symbol, names),
    ]
    return b"".join([*parts, hashes, strings, _RETURN_ONE])
