"""Reads a bbolt database, the file in which etcd keeps its data, or writes one from sorted entries.

The file is an array of pages. We write two copies of the header, an empty free list, then a B+tree for each
bucket, leaves first, and last a tree that names the buckets. A node larger than a page runs on into the next.
"""

import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from mmap import mmap
from typing import BinaryIO

Entry = tuple[bytes, bytes]
_Child = tuple[bytes, int]  # a node's first key, and its page

_PAGE_BYTES = 4096
_BRANCH, _LEAF, _META, _FREE_LIST = 0x01, 0x02, 0x04, 0x10
_HOLDS_BUCKET = 0x01
_MAGIC, _VERSION = 0xED0CDAED, 2
_BRANCH_CHILDREN_MAX = 100

# bbolt uses the machine's own byte order.
_PAGE_HEADER = struct.Struct("=QHHI")  # page, type, elements, further pages
_LEAF_ELEMENT = struct.Struct("=IIII")  # flags, distance to the key, key size, value size
_BRANCH_ELEMENT = struct.Struct("=IIQ")  # distance to the key, key size, child's page
_BUCKET = struct.Struct("=QQ")  # root page, sequence
_FILE_HEADER = struct.Struct("=IIII16sQQQ")  # magic, version, page size, flags, root, free list, pages, txid


class Database:
    """A file that is malformed raises ValueError or struct.error."""

    def __init__(self, data: mmap) -> None:
        self._data = data
        self._page_bytes = _FILE_HEADER.unpack_from(data, _PAGE_HEADER.size)[2]
        roots = {}  # by transaction
        for start in (_PAGE_HEADER.size, self._page_bytes + _PAGE_HEADER.size):
            header = data[start : start + _FILE_HEADER.size]
            is_whole = data[start + len(header) : start + len(header) + 8] == struct.pack(
                "=Q", _fnv1a(header)
            )
            if is_whole and header.startswith(struct.pack("=II", _MAGIC, _VERSION)):
                *_, root, _, _, transaction = _FILE_HEADER.unpack(header)
                roots[transaction] = root
        if not roots:
            raise ValueError("it has no bbolt header")
        self._buckets = dict(self._walk(roots[max(roots)]))

    def entries(self, bucket: bytes) -> Iterator[Entry]:
        """In the order of their keys."""
        if bucket not in self._buckets:
            raise ValueError(f"it has no bucket named {bucket.decode()}")
        return self._walk(self._buckets[bucket])

    def _walk(self, bucket: bytes) -> Iterator[Entry]:
        if not (root := _BUCKET.unpack_from(bucket)[0]):
            yield from _read_leaf(bucket, _BUCKET.size)  # a small bucket has its one page within it
            return
        pages, seen = [root], set()
        while pages:
            page = pages.pop()
            start = page * self._page_bytes
            if page in seen or start >= len(self._data):
                raise ValueError(f"page {page} is used twice, or is past the end")
            seen.add(page)
            _, page_type, count, _ = _PAGE_HEADER.unpack_from(self._data, start)
            if page_type == _BRANCH:
                first = start + _PAGE_HEADER.size
                elements = self._data[first : first + count * _BRANCH_ELEMENT.size]
                pages += reversed([child for _, _, child in _BRANCH_ELEMENT.iter_unpack(elements)])
            else:
                yield from _read_leaf(self._data, start)


def _read_leaf(data: bytes | mmap, start: int) -> Iterator[Entry]:
    page, page_type, count, _ = _PAGE_HEADER.unpack_from(data, start)
    if page_type != _LEAF:
        raise ValueError(f"page {page} is neither a branch nor a leaf")
    for index in range(count):
        element = start + _PAGE_HEADER.size + index * _LEAF_ELEMENT.size
        _, distance, key_bytes, value_bytes = _LEAF_ELEMENT.unpack_from(data, element)
        value = element + distance + key_bytes
        yield data[value - key_bytes : value], data[value : value + value_bytes]


def write_database(file: BinaryIO, buckets: Mapping[bytes, Iterable[Entry]]) -> None:
    """Each bucket's entries must come in the order of their keys."""
    pages = _Pages(file, first=2)
    free_list = pages.append(_FREE_LIST, 0, b"")
    roots = [(name, _BUCKET.pack(_write_tree(pages, buckets[name]), 0)) for name in sorted(buckets)]
    root = _BUCKET.pack(_write_tree(pages, roots, _HOLDS_BUCKET), 0)

    headers = _Pages(file, first=0)
    for transaction in (0, 1):
        header = _FILE_HEADER.pack(_MAGIC, _VERSION, _PAGE_BYTES, 0, root, free_list, pages.next, transaction)
        headers.append(_META, 0, header + struct.pack("=Q", _fnv1a(header)))


class _Pages:
    def __init__(self, file: BinaryIO, first: int) -> None:
        file.seek(first * _PAGE_BYTES)
        self._file = file
        self.next = first

    def append(self, page_type: int, elements: int, body: bytes) -> int:
        page = self.next
        spanned = -(-(_PAGE_HEADER.size + len(body)) // _PAGE_BYTES)
        node = _PAGE_HEADER.pack(page, page_type, elements, spanned - 1) + body
        self._file.write(node.ljust(spanned * _PAGE_BYTES, b"\0"))
        self.next += spanned
        return page


def _write_tree(pages: _Pages, entries: Iterable[Entry], flags: int = 0) -> int:
    level = [_write_leaf(pages, leaf, flags) for leaf in _leaves(entries)]
    while len(level) > 1:
        # Even shares, because bbolt cannot rebalance under a branch that has one child.
        count = -(-len(level) // _BRANCH_CHILDREN_MAX)
        shares = [
            level[len(level) * index // count : len(level) * (index + 1) // count] for index in range(count)
        ]
        level = [_write_branch(pages, children) for children in shares]
    return level[0][1]


def _leaves(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    """Several pages to a leaf, so that values of a few kilobytes waste little. An empty tree has one leaf."""
    leaf: list[Entry] = []
    size = _PAGE_HEADER.size
    for key, value in entries:
        entry_size = _LEAF_ELEMENT.size + len(key) + len(value)
        if leaf and size + entry_size > 4 * _PAGE_BYTES:
            yield leaf
            leaf, size = [], _PAGE_HEADER.size
        leaf.append((key, value))
        size += entry_size
    yield leaf


def _write_leaf(pages: _Pages, entries: Sequence[Entry], flags: int) -> _Child:
    elements, data = bytearray(), bytearray()
    for index, (key, value) in enumerate(entries):
        distance = (len(entries) - index) * _LEAF_ELEMENT.size + len(data)
        elements += _LEAF_ELEMENT.pack(flags, distance, len(key), len(value))
        data += key + value
    return entries[0][0] if entries else b"", pages.append(_LEAF, len(entries), bytes(elements + data))


def _write_branch(pages: _Pages, children: Sequence[_Child]) -> _Child:
    elements, data = bytearray(), bytearray()
    for index, (key, page) in enumerate(children):
        distance = (len(children) - index) * _BRANCH_ELEMENT.size + len(data)
        elements += _BRANCH_ELEMENT.pack(distance, len(key), page)
        data += key
    return children[0][0], pages.append(_BRANCH, len(children), bytes(elements + data))


def _fnv1a(data: bytes) -> int:
    digest = 0xCBF29CE484222325
    for byte in data:
        digest = (digest ^ byte) * 0x100000001B3 % 2**64
    return digest
