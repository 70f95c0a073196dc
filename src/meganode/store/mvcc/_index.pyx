# cython: cdivision=True
"""Entries in key order, for range reads: a B-tree of two levels. Updating an existing key never touches it.

With room for four entries in a block, and * marking a deleted key whose history is not yet compacted:

    [a b* d e] live 3      [m p] live 2, separator m

Adding c splits the full block. Compacting b away removes its entry:

    [a c] live 2      [d e] live 2, separator d      [m p] live 2, separator m

A search bisects the separators, and then one block. A count adds up `live` for whole blocks, without reading keys.
"""

cimport cython
from cpython.pythread cimport PyThread_start_new_thread
from libc.stdlib cimport calloc, free, malloc, realloc
from libc.string cimport memcpy, memmove

from meganode.store.mvcc._key_sort cimport Ranked, sort_by_key
from meganode.store.mvcc._record cimport Record, key_of, prefetch
from meganode.wire.protowire cimport Buffer, Span, before, span_of_bytes, starts_with


cdef enum:
    FAN_OUT = 16  # its square is BLOCK_ENTRIES
    # A larger index is freed on a thread, since a deleted tenant's keys would hold up the other tenants.
    FREED_AT_ONCE_BLOCKS_MAX = 16

cdef struct Blocks:
    Block** first
    Py_ssize_t count

BLOCK_ENTRIES_MAX = BLOCK_ENTRIES  # tests lower it


cdef inline Span _key_at(Block* block, int offset) noexcept:
    return key_of(block.entries[offset].latest)


cdef inline int _skip_lesser(Block* block, Span key, int start, int stride) noexcept:
    """Steps from `start` past whole strides of keys that are less than `key`, up to FAN_OUT of them.

    Each key is two cache misses away, so all the candidates are fetched together before the search.
    """
    cdef int low = 0, high = min(<int>FAN_OUT, (block.size - start) // stride), middle
    cdef Entry** candidates = block.entries + start + stride - 1
    for middle in range(high):
        prefetch(candidates[middle * stride])
    for middle in range(high):
        prefetch(&candidates[middle * stride].latest.key_size)
        prefetch(<char*>(candidates[middle * stride].latest + 1) + key.size)
    while low < high:
        middle = (low + high) >> 1
        if before(key_of(candidates[middle * stride].latest), key):
            low = middle + 1
        else:
            high = middle
    return start + low * stride


cdef inline Span _separator(Block* block) noexcept:
    return Span(<char*>(block + 1), block.separator_size)


cdef void _move_tail(Block* source, int offset, Block* target) noexcept:
    cdef int index, live = 0
    for index in range(offset, source.size):
        live += source.entries[index].latest.version != 0
    memcpy(target.entries + target.size, source.entries + offset, (source.size - offset) * sizeof(Entry*))
    target.size += source.size - offset
    target.live += live
    target.changed = max(target.changed, source.changed)
    source.size = offset
    source.live -= live


cdef void _free_blocks(Blocks blocks) noexcept nogil:
    cdef Py_ssize_t block_number
    cdef int offset
    cdef Record* record
    cdef Entry* entry
    for block_number in range(blocks.count):
        for offset in range(blocks.first[block_number].size):
            entry = blocks.first[block_number].entries[offset]
            while entry.latest != NULL:
                record = entry.latest
                entry.latest = record.previous
                free(record)
            free(entry)
        free(blocks.first[block_number])
    free(blocks.first)


cdef void _free_on_thread(void* blocks) noexcept nogil:
    _free_blocks((<Blocks*>blocks)[0])
    free(blocks)


@cython.final
cdef class Index:
    """Owns the entries and their records. No block is ever empty."""

    def __cinit__(self):
        self._block_entries_max = min(BLOCK_ENTRIES_MAX, <int>BLOCK_ENTRIES)
        self._deferred = Buffer()

    def __dealloc__(self):
        cdef Blocks* owned = <Blocks*>malloc(sizeof(Blocks)) if self.block_count > FREED_AT_ONCE_BLOCKS_MAX else NULL
        if owned != NULL:
            owned[0] = Blocks(self.blocks, self.block_count)
            if PyThread_start_new_thread(_free_on_thread, owned) != -1:
                return
            free(owned)
        _free_blocks(Blocks(self.blocks, self.block_count))

    cdef Position seek(self, Span key) noexcept:
        """The position of the first entry at or after `key`."""
        if self.block_count == 0:
            return self.past_end()
        cdef Position position = self._locate(key)
        return position if position.offset < self.blocks[position.block].size else Position(position.block + 1, 0)

    cdef Position past_end(self) noexcept:
        return Position(self.block_count, 0)

    cdef Position stop_at(self, bytes end) noexcept:
        """Where a range with this end stops."""
        return self.past_end() if end is None else self.seek(span_of_bytes(end))

    cdef bint has_prefix(self, Span prefix) except -1:
        self.add_deferred()
        cdef Position position = self.seek(prefix)
        return position.block < self.block_count and starts_with(key_of(entry_at(self, position).latest), prefix)

    cdef int add(self, Entry* entry) except -1:
        if self.block_count == 0:
            self._insert_block(0, key_of(entry.latest))
        cdef Position position = self._locate(key_of(entry.latest))
        return self._insert(&position, entry)

    cdef int defer(self, Entry* entry) except -1:
        """For loading many keys: sorting them and adding them in order misses the cache far less."""
        (<Entry**>self._deferred.extend(sizeof(Entry*)))[0] = entry
        return 0

    cdef int add_deferred(self) except -1:
        cdef size_t count = self._deferred.size // sizeof(Entry*), index
        if count == 0:
            return 0
        cdef Entry** entries = <Entry**>self._deferred.data
        cdef Ranked* items = <Ranked*>malloc(count * sizeof(Ranked))
        if items == NULL:
            raise MemoryError
        cdef Position position
        try:
            for index in range(count):
                items[index].entry = entries[index]
            self._deferred.release()
            sort_by_key(items, count, 0)
            self.add(items[0].entry)
            position = self._locate(key_of(items[0].entry.latest))
            for index in range(1, count):
                if index + 16 < count:
                    prefetch(items[index + 16].entry)
                    prefetch(items[index + 8].entry.latest + 1)
                position.offset += 1
                if not self._comes_before(key_of(items[index].entry.latest), position):
                    position = self._locate(key_of(items[index].entry.latest))
                self._insert(&position, items[index].entry)
        finally:
            free(items)
        return 0

    cdef void note_existence(self, Entry* entry) noexcept:
        """The entry's key has just ceased to exist, or exists again."""
        cdef Block* block = self.blocks[self._locate(key_of(entry.latest)).block]
        block.live += 1 if entry.latest.version else -1
        block.changed = max(block.changed, entry.latest.mod_revision)

    cdef void remove(self, Entry* entry) noexcept:
        cdef Position position = self._locate(key_of(entry.latest))
        cdef Block* block = self.blocks[position.block]
        cdef Entry** slot = block.entries + position.offset
        block.size -= 1
        block.live -= entry.latest.version != 0
        memmove(slot, slot + 1, (block.size - position.offset) * sizeof(Entry*))
        if position.block > 0 and self.blocks[position.block - 1].size + block.size <= self._block_entries_max // 2:
            _move_tail(block, 0, self.blocks[position.block - 1])
        if block.size == 0:
            self._remove_block(position.block)

    cdef bint _comes_before(self, Span key, Position position) noexcept:
        if position.offset < self.blocks[position.block].size:
            return before(key, _key_at(self.blocks[position.block], position.offset))
        return position.block + 1 == self.block_count or before(key, _separator(self.blocks[position.block + 1]))

    cdef int _insert(self, Position* position, Entry* entry) except -1:
        """Leaves `position` at the entry."""
        cdef Block* block = self.blocks[position.block]
        cdef Block* upper
        if block.size == self._block_entries_max:
            upper = self._insert_block(position.block + 1, _key_at(block, block.size // 2))
            _move_tail(block, block.size // 2, upper)
            if position.offset > block.size:
                position[0] = Position(position.block + 1, position.offset - block.size)
                block = upper
        cdef Entry** slot = block.entries + position.offset
        memmove(slot + 1, slot, (block.size - position.offset) * sizeof(Entry*))
        slot[0] = entry
        block.size += 1
        block.live += 1
        block.changed = max(block.changed, entry.latest.mod_revision)
        return 0

    cdef Position _locate(self, Span key) noexcept:
        """Where `key` is or would go, which may be just past the end of a block."""
        cdef Py_ssize_t low = 0, high = self.block_count, middle
        while high - low > 1:
            middle = (low + high) >> 1
            if before(key, _separator(self.blocks[middle])):
                high = middle
            else:
                low = middle
        cdef Position position = Position(low, 0)
        cdef Block* block = self.blocks[low]
        position.offset = _skip_lesser(block, key, _skip_lesser(block, key, 0, FAN_OUT), 1)
        return position

    cdef Block* _insert_block(self, Py_ssize_t block_number, Span separator) except NULL:
        cdef Block** grown
        if self.block_count == self._capacity:
            grown = <Block**>realloc(self.blocks, (2 * self._capacity + 16) * sizeof(Block*))
            if grown == NULL:
                raise MemoryError
            self.blocks, self._capacity = grown, 2 * self._capacity + 16
        cdef Block* block = <Block*>calloc(1, sizeof(Block) + separator.size)
        if block == NULL:
            raise MemoryError
        block.separator_size = separator.size
        memcpy(block + 1, separator.at, separator.size)
        cdef Block** slot = self.blocks + block_number
        memmove(slot + 1, slot, (self.block_count - block_number) * sizeof(Block*))
        slot[0] = block
        self.block_count += 1
        return block

    cdef void _remove_block(self, Py_ssize_t block_number) noexcept:
        cdef Block** slot = self.blocks + block_number
        free(slot[0])
        self.block_count -= 1
        memmove(slot, slot + 1, (self.block_count - block_number) * sizeof(Block*))
