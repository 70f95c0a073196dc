"""Keys, their versions and their history: every operation that changes them.

A key has one Entry, which the table finds by hash and the index by order. Each write adds a Record to the front of
the entry's chain, and to the end of its kind's history. After put(a) at revisions 2 and 3, and delete(a) at 4:

    chain of a: 4 (tombstone) ─► 3 ─► 2      history: 2 3 4

Trimming an event frees the version that it replaced, so its own revision stays readable:

    trim through 3:   chain of a: 4 (tombstone) ─► 3      history: 4
    trim through 4:   a has no entry                      history: empty

`revision` is that of the last finished Txn. `committed` trails it until the journal has the write, and is what
reads and watches see.
"""

cimport cython
from libc.stdlib cimport free, malloc

from meganode.store.mvcc._index cimport Position, next_position, entry_at, key_before, precedes
from meganode.store.mvcc._record cimport decode, footprint, key_of, message_of, new_record, prefetch, visible
from meganode.store.mvcc._table cimport WARMED_KEYS_MAX
from meganode.wire.canonical cimport take_nested
from meganode.wire.protowire cimport Buffer, Span, after, bytes_of, span_of_bytes


cdef enum:
    KEY_BYTES = 72  # a key's entry and its places in the table and the index
    EVENT_BYTES = 16  # an event's place in its kind's history
    # A vast delete counts as no more than this, or the writes that waited for it would all be refused.
    TXN_BACKLOG_MAX = 64 << 20

# Long work is done in slices of about this size, so that other requests get in between.
SLICE_BYTES = 512 << 10
SLICE_RECORDS = 8192


@cython.final
cdef class Keyspace:
    def __init__(self, volatile_prefixes=()):
        self.kinds, self.table, self.index = Kinds(volatile_prefixes), Table(), Index()
        self.revision = self.committed = 1
        self.compacted = -1
        self.slice_bytes, self.slice_records = SLICE_BYTES, SLICE_RECORDS
        self._keys_by_lease, self.unjournalled_parts, self._txn_parts = {}, [], []
        self.unjournalled, self.scratch, self.changes = Buffer(), Buffer(), Buffer()

    def shorten_slices(self, Py_ssize_t slice_bytes, Py_ssize_t slice_records):
        self.slice_bytes = min(self.slice_bytes, slice_bytes)
        self.slice_records = min(self.slice_records, slice_records)

    # Writes. All until the next `end_txn` share one revision.

    def put(self, bytes key not None, bytes value not None, int64_t lease=0):
        self.put_entry(self.table.find(span_of_bytes(key)), span_of_bytes(key), span_of_bytes(value), lease)

    def delete(self, bytes key not None):
        self.delete_entry(self.table.find(span_of_bytes(key)))

    def delete_some(self, bytes start not None, bytes end):
        cdef Position position = self.index.seek(span_of_bytes(start)), stop = self.index.stop_at(end)
        cdef Py_ssize_t deleted = 0, visited = 0
        while precedes(position, stop) and visited < self.slice_records:
            deleted += self.delete_entry(entry_at(self.index, position))
            visited += 1
            position = next_position(self.index, position)
        return deleted, key_before(self.index, position, stop)

    cdef int put_entry(self, Entry* entry, Span key, Span value, int64_t lease) except -1:
        cdef KeyValue fields = KeyValue(key, self.revision + 1, self.revision + 1, 1, value, lease)
        if entry != NULL and entry.latest.version:
            fields.create_revision = entry.latest.create_revision
            fields.version = entry.latest.version + 1
        return self._write(entry, &fields)

    cdef int delete_entry(self, Entry* entry) except -1:
        """Returns how many keys that deleted."""
        if entry == NULL or entry.latest.version == 0:
            return 0
        cdef Span key = key_of(entry.latest), no_value = Span(NULL, 0)
        cdef KeyValue fields = KeyValue(key, 0, self.revision + 1, 0, no_value, 0)
        self._write(entry, &fields)
        return 1

    cpdef int64_t end_txn(self) except -1:
        self.revision += self.changes_in_txn != 0
        self.changes_in_txn = self.txn_wrote_volatile = self.txn_wrote_durable = 0
        self._txn_offset = self.unjournalled.size
        if self._txn_parts:
            self.unjournalled_parts += self._txn_parts
            self.parts_backlog += min(sum(map(len, self._txn_parts)), <int>TXN_BACKLOG_MAX)
            self._txn_parts = []
        if not self.keeps_changes:
            self.changes.size = 0
        return self.revision

    def undo_some(self):
        self.unjournalled.size, self._txn_parts = self._txn_offset, []
        self.txn_wrote_volatile = self.txn_wrote_durable = False
        for _ in range(min(<Py_ssize_t>self.changes_in_txn, self.slice_records)):
            self.changes_in_txn -= 1
            self.changes.size -= sizeof(Record*)
            self._undo((<Record**>(self.changes.data + self.changes.size))[0])
        return self.changes_in_txn != 0

    @property
    def txn_revision(self):
        return self.revision + (self.changes_in_txn != 0)

    cdef int _write(self, Entry* entry, KeyValue* fields) except -1:
        cdef Record* record = self._install(entry, fields, False)
        self._log(record, self.changes_in_txn)
        (<Record**>self.changes.extend(sizeof(Record*)))[0] = record
        self.changes_in_txn += 1
        if (<Kind>record.entry.kind).is_volatile:
            self.txn_wrote_volatile = True
            return 0
        self.txn_wrote_durable = True
        if self.unjournalled.size >= self.slice_bytes:
            self._set_txn_aside()
        return self.unjournalled.put_field(2, message_of(record))

    cdef int _undo(self, Record* record) except -1:
        """Takes back the latest write. No history may have been trimmed since it was made."""
        cdef Entry* entry = record.entry
        cdef Record* previous = record.previous
        cdef Kind kind = <Kind>entry.kind
        kind.unlog()
        kind.puts -= record.version != 0
        kind.deletes -= record.version == 0
        self._account(kind, 0, -EVENT_BYTES)
        self._weigh(record, -1)
        self._move_lease(key_of(record), record.lease, 0 if previous == NULL else previous.lease)
        if previous == NULL:
            self.table.remove(entry)
            self.index.remove(entry)
            free(entry)
        else:
            entry.latest = previous
            if previous.version == 0 or record.version == 0:
                self.index.note_existence(entry)
        free(record)
        return 0

    cdef int _set_txn_aside(self) except -1:
        """Empties the buffer into parts, so that a large Txn or batch is never copied in one piece."""
        cdef Buffer buffer = self.unjournalled
        if self._txn_offset:
            self.unjournalled_parts.append(bytes_of(Span(buffer.data, self._txn_offset)))
            self.parts_backlog += self._txn_offset
        if buffer.size > self._txn_offset:
            self._txn_parts.append(bytes_of(Span(buffer.data + self._txn_offset, buffer.size - self._txn_offset)))
        buffer.size = self._txn_offset = 0
        return 0

    cdef Record* _install(self, Entry* entry, KeyValue* fields, bint defers_index) except NULL:
        cdef Record* record = new_record(fields)
        cdef Record* previous = NULL if entry == NULL else entry.latest
        cdef Kind kind
        if entry == NULL:
            kind = self.kinds.of(fields.key, fields.mod_revision, self.index)
            entry = <Entry*>malloc(sizeof(Entry))
            if entry == NULL:
                raise MemoryError
            entry[0] = Entry(record, <void*>kind)
            self.table.add(entry)
            if defers_index:
                self.index.defer(entry)
            else:
                self.index.add(entry)
        else:
            entry.latest = record
            if previous.version == 0 or record.version == 0:
                self.index.note_existence(entry)
        record.entry, record.previous = entry, previous
        self._weigh(record, 1)
        self._move_lease(key_of(record), 0 if previous == NULL else previous.lease, record.lease)
        return record

    cdef void _weigh(self, Record* record, int sign) noexcept:
        """Counts a record in place of the one before it; or, with a sign of -1, takes that back."""
        cdef Kind kind = <Kind>record.entry.kind
        cdef Record* previous = record.previous
        if previous != NULL and previous.version:
            kind.keys -= sign
            self._account(kind, -sign * (footprint(previous) + KEY_BYTES), sign * footprint(previous))
        if record.version:
            kind.keys += sign
            self._account(kind, sign * (footprint(record) + KEY_BYTES), 0)
        else:
            self._account(kind, 0, sign * footprint(record))

    cdef int _log(self, Record* record, uint32_t order) except -1:
        cdef Kind kind = <Kind>record.entry.kind
        record.order = order
        kind.log(record)
        kind.puts += record.version != 0
        kind.deletes += record.version == 0
        self._account(kind, 0, EVENT_BYTES)
        return 0

    cdef int _move_lease(self, Span key, int64_t old, int64_t new) except -1:
        if old == new:
            return 0
        # Dicts of bytes, not sets: the cycle collector leaves those alone.
        if old:
            keys = self._keys_by_lease[old]
            del keys[bytes_of(key)]
            if not keys:
                del self._keys_by_lease[old]
        if new:
            self._keys_by_lease.setdefault(new, {})[bytes_of(key)] = None
        return 0

    cdef void _account(self, Kind kind, int64_t live_bytes, int64_t history_bytes) noexcept:
        kind.live_bytes += live_bytes
        kind.history_bytes += history_bytes
        self.live_bytes += live_bytes
        self.history_bytes += history_bytes

    # Single keys

    def get(self, bytes key not None, int64_t revision):
        cdef Entry* entry = self.table.find(span_of_bytes(key))
        cdef Record* record = NULL if entry == NULL else visible(entry.latest, revision)
        return None if record == NULL else bytes_of(message_of(record))

    def keys_of_lease(self, int64_t lease):
        return list(self._keys_by_lease.get(lease, ()))

    # To and from the disk

    @property
    def unjournalled_bytes(self):
        return self._txn_offset + self.parts_backlog

    def take_unjournalled(self):
        if self.changes_in_txn:
            self._set_txn_aside()
        elif self.unjournalled.size:
            self.unjournalled_parts.append(self.unjournalled.take())
        parts, self.unjournalled_parts = self.unjournalled_parts, []
        self._txn_offset = self.parts_backlog = 0
        return parts

    def load_some(self, bytes records not None, size_t offset, bint as_history, bint more_follow):
        cdef Span source = span_of_bytes(records), message
        source = after(source, min(offset, <size_t>source.size))
        cdef KeyValue fields
        cdef Entry* entry
        cdef Record* record
        cdef int warmed = 0
        for _ in range(self.slice_records):
            if source.size == 0:
                break
            warmed = warmed - 1 if warmed > 1 else self._warm_next(source)
            if not take_nested(&source, 2, &message) or not decode(message, &fields):
                raise ValueError("a record is malformed")
            entry = self.table.find(fields.key)
            if fields.version == 0 and (entry == NULL or entry.latest.version == 0):
                raise ValueError("a record deletes a key that does not exist")
            if not as_history and entry != NULL:
                raise ValueError("a key is stored twice")
            if as_history and fields.mod_revision < self.revision:
                raise ValueError("a record's revision is out of order")
            if fields.version == 0:
                self.index.add_deferred()
            record = self._install(entry, &fields, more_follow)
            if as_history:
                self._loaded_order = self._loaded_order + 1 if fields.mod_revision == self.revision else 0
                self.revision = fields.mod_revision
                self._log(record, self._loaded_order)
        return len(records) - source.size

    cdef int _warm_next(self, Span records) noexcept:
        cdef Span keys[WARMED_KEYS_MAX]
        cdef Span message
        cdef int count = 0
        while count < WARMED_KEYS_MAX and take_nested(&records, 2, &message):
            count += take_nested(&message, 1, &keys[count])
        self.table.warm(keys, count)
        return count

    def finish_loading(self):
        self.index.add_deferred()

    # History

    def trim(self, Kind kind not None, int64_t through, int64_t bytes_kept, Py_ssize_t events_max):
        cdef Py_ssize_t first = kind.head, stop = min(kind.tail, kind.head + events_max)
        cdef Record* event
        cdef int64_t freed
        while kind.head < stop and kind.history_bytes > bytes_kept:
            event = kind.events[kind.head]
            if event.mod_revision > through:
                break
            if kind.head + 16 < stop:
                prefetch(kind.events[kind.head + 16])
                prefetch(kind.events[kind.head + 8].previous)
            kind.head += 1
            kind.discarded = max(kind.discarded, event.mod_revision)
            freed = EVENT_BYTES
            if event.previous != NULL:
                freed += footprint(event.previous)
                free(event.previous)
                event.previous = NULL
            if event.version == 0 and event.entry.latest == event:
                freed += footprint(event)
                self.table.remove(event.entry)
                self.index.remove(event.entry)
                free(event.entry)
                free(event)
            self._account(kind, 0, -freed)
        return kind.head - first
