# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""Reads from each Node and Pod the little that the fleet acts on."""

cimport cython
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memcpy

import numpy as np

from meganode.fleet import annotations, identifiers
from meganode.fleet.states import TEMPLATE_CONTAINERS_MAX, NodeState, PodState, PodWork

from meganode.wire.protowire cimport Field, Span, bytes_of, find, same, span_of, span_of_text, starts_with, take_field, text_of

cdef extern from "string.h":
    void* memmem(const void* text, size_t text_size, const void* part, size_t part_size)

# Field numbers, as in kube/types/tables/.
cdef enum:
    METADATA = 1
    SPEC = 2
    STATUS = 3
    META_UID = 5
    META_GENERATION = 7
    META_CREATED = 8
    META_DELETED = 9
    META_GRACE_PERIOD = 10
    META_LABELS = 11
    META_ANNOTATIONS = 12
    META_OWNERS = 13
    NODE_CAPACITY = 1
    NODE_CONDITIONS = 4
    NODE_ADDRESSES = 5
    NODE_INFO = 7
    INFO_KUBELET_VERSION = 7
    SPEC_CONTAINERS = 2
    SPEC_RESTART_POLICY = 3
    SPEC_DEADLINE = 5
    SPEC_NODE_NAME = 10
    SPEC_INIT_CONTAINERS = 20
    SPEC_READINESS_GATES = 28
    SPEC_EPHEMERAL_CONTAINERS = 34
    CONTAINER_LIFECYCLE = 12
    CONTAINER_RESTART_POLICY = 24
    LIFECYCLE_PRE_STOP = 2
    HANDLER_SLEEP = 4
    POD_PHASE = 1
    POD_CONDITIONS = 2
    POD_START_TIME = 7
    POD_CONTAINER_STATUSES = 8
    POD_OBSERVED_GENERATION = 17
    STATUS_STATE = 2
    STATUS_LAST_STATE = 3
    STATUS_CONTAINER_ID = 8
    STATE_RUNNING = 2
    # containerd://, and the half of a container's ID that it shares with the others of its pod.
    SHARED_ID_SIZE = 13 + 32

cdef Py_ssize_t CONTAINERS_MAX = TEMPLATE_CONTAINERS_MAX
cdef uint8_t NOT_OURS = NodeState.NOT_OURS, NODE_NOT_READY = NodeState.NOT_READY
cdef uint8_t NODE_READY = NodeState.READY, NODE_FAILED = NodeState.FAILED
cdef int UNBOUND = PodState.UNBOUND, ELSEWHERE = PodState.ELSEWHERE, STARTING = PodState.STARTING
cdef int RUNNING = PodState.RUNNING, SUCCEEDED = PodState.SUCCEEDED, FAILED = PodState.FAILED
cdef Py_ssize_t DIGITS = identifiers.NAME_DIGITS
cdef Span OWNER = span_of_text(annotations.OWNER), IS_FAILED = span_of_text(annotations.FAILED)
cdef Span KWOK = span_of_text(annotations.KWOK_NODE), FAKE = Span(b"fake", 4), YES = Span(b"true", 4)
cdef Span OUR_PREFIX = span_of_text(annotations.PREFIX), KWOK_STAGE = Span(b".stage.kwok.x-k8s.io", 20)
cdef Span READY = Span(b"Ready", 5), TRUE = Span(b"True", 4), FALSE = Span(b"False", 5)
cdef Span INTERNAL_IP = Span(b"InternalIP", 10)
cdef Span JOB = Span(b"Job", 3), PHASE_RUNNING = Span(b"Running", 7)
cdef Span PHASE_SUCCEEDED = Span(b"Succeeded", 9), PHASE_FAILED = Span(b"Failed", 6)

cdef Span SANDBOX = Span(b"PodReadyToStartContainers", 25), SCHEDULED = Span(b"PodScheduled", 12)
cdef Span ALWAYS = Span(b"Always", 6), CONTAINERD = Span(b"containerd://", 13)


cdef Span lookup(Span message, uint64_t list_number, Span key) except *:
    """In a list of pairs, such as annotations or conditions, the second field of the one whose first is `key`."""
    cdef Field entry
    while take_field(&message, &entry):
        if entry.number == list_number and same(find(entry.payload, 1), key):
            return find(entry.payload, 2)
    return Span(NULL, 0)


cdef int copy_row(uint8_t[:, ::1] rows, Py_ssize_t row, Span text) except -1:
    if 0 < text.size <= rows.shape[1]:
        memcpy(&rows[row, 0], text.at, text.size)
    return 0


def scan_nodes(list values not None, str fleet_name, bint adopt_kwok):
    cdef Py_ssize_t count = len(values), row
    states = np.zeros(count, np.uint8)
    uids, addresses = np.zeros(count, identifiers.UID_DTYPE), np.zeros(count, identifiers.ADDRESS_DTYPE)
    cdef uint8_t[::1] state = states
    cdef uint8_t[:, ::1] uid_rows = characters_of(uids), address_rows = characters_of(addresses)
    cdef Span name = span_of_text(fleet_name), metadata, status, owner
    for row in range(count):
        value = values[row]
        if value is None:
            continue
        metadata = find(span_of(value), METADATA)
        owner = lookup(metadata, META_ANNOTATIONS, OWNER)
        if not (same(owner, name) if owner.size else adopt_kwok and same(lookup(metadata, META_ANNOTATIONS, KWOK), FAKE)):
            continue
        status = find(span_of(value), STATUS)
        state[row] = (
            NODE_FAILED if same(lookup(metadata, META_ANNOTATIONS, IS_FAILED), YES)
            else NODE_READY if same(lookup(status, NODE_CONDITIONS, READY), TRUE)
            else NODE_NOT_READY
        )
        copy_row(uid_rows, row, find(metadata, META_UID))
        copy_row(address_rows, row, lookup(status, NODE_ADDRESSES, INTERNAL_IP))
    return states, uids, addresses


def scan_identities(list values not None):
    cdef Py_ssize_t count = len(values), row
    uids, times = np.zeros(count, identifiers.UID_DTYPE), np.zeros(count, np.int64)
    cdef uint8_t[:, ::1] uid_rows = characters_of(uids)
    cdef int64_t[::1] created = times
    cdef Span metadata, time
    cdef Field seconds
    for row in range(count):
        value = values[row]
        metadata = find(span_of(value), METADATA)
        copy_row(uid_rows, row, find(metadata, META_UID))
        time = find(metadata, META_CREATED)
        if take_field(&time, &seconds):
            created[row] = seconds.integer
    return uids, times


cdef object characters_of(strings):
    return strings.view(np.uint8).reshape(len(strings), strings.itemsize)


@cython.final
cdef class NodeIndex:
    cdef readonly dict adopted
    cdef dict _series
    # For a series that has grown, the end of each further run of numbers, and what turns those into rows.
    cdef dict _extensions
    # The series last looked up, which spares most lookups the dict.
    cdef bytes _prefix
    cdef int64_t _first, _count

    def __init__(self, series):
        self.adopted, self._series, self._prefix = {}, {}, b""
        self._extensions = {}
        first = 0
        for prefix, count in series:
            self._series[f"{prefix}-".encode()] = first, count
            first += count

    def extend(self, str prefix, int64_t start, int64_t stop, int64_t first_row):
        self._extensions.setdefault(f"{prefix}-".encode(), []).append((stop, first_row - start))

    cdef int64_t find(self, Span name) except -2:
        cdef Span prefix = Span(name.at, name.size - DIGITS)
        cdef int64_t number = 0
        cdef Py_ssize_t at
        if prefix.size > 0:
            for at in range(prefix.size, name.size):
                if not c"0" <= name.at[at] <= c"9":
                    break
                number = number * 10 + name.at[at] - c"0"
            else:
                if not same(prefix, span_of(self._prefix)):
                    self._prefix = bytes_of(prefix)
                    self._first, self._count = self._series.get(self._prefix, (0, 0))
                if number < self._count:
                    return self._first + number
                # A node that was adopted before its series grew keeps its row.
                if self._extensions and not (self.adopted and text_of(name) in self.adopted):
                    for stop, offset in self._extensions.get(self._prefix, ()):
                        if number < <int64_t>stop:
                            return number + <int64_t>offset
        return self.adopted.get(text_of(name), -1)

    def rows(self, list names not None):
        found = np.empty(len(names), np.int64)
        cdef int64_t[::1] rows = found
        for at in range(len(names)):
            rows[at] = self.find(span_of_text(names[at]))
        return found


cdef enum Need:
    START, COMPLETE, STOP, DELETE, DECIDE, NOTHING


@cython.final
cdef class PodTracker:
    cdef readonly dict states
    cdef readonly set skipped_nodes
    cdef public bint nothing_is_plain
    cdef int64_t[6] _counts

    def __init__(self):
        self.states = {}
        self.skipped_nodes = set()

    def count(self, state):
        return self._counts[<int>PodState(state)]

    def observe(self, changes, NodeIndex nodes not None, const uint8_t[::1] node_states):
        cdef list keys = changes.keys, versions = changes.versions, values = changes.values
        cdef list starts = [], completions = [], stops = [], deletions = [], others = []
        # By Need.
        cdef tuple lists = (starts, completions, stops, deletions, others)
        cdef Need need
        cdef Py_ssize_t at
        cdef Span pod, node, status, phase
        cdef uint8_t node_state
        cdef int64_t row
        cdef int state
        if not len(keys) == len(versions) == len(values):
            raise ValueError("the lists differ in length")
        for at in range(len(keys)):
            key, value = keys[at], values[at]
            before = self.states.get(key)
            if before is not None:
                self._counts[<int>before] -= 1
            if value is None:
                self.states.pop(key, None)
                continue
            pod = span_of(value)
            node = find(find(pod, SPEC), SPEC_NODE_NAME)
            state = UNBOUND
            if node.size:
                row = nodes.find(node)
                node_state = node_states[row] if 0 <= row < node_states.shape[0] else NOT_OURS
                status = find(pod, STATUS)
                phase = find(status, POD_PHASE)
                state = (
                    ELSEWHERE if node_state == NOT_OURS
                    else RUNNING if same(phase, PHASE_RUNNING)
                    else SUCCEEDED if same(phase, PHASE_SUCCEEDED)
                    else FAILED if same(phase, PHASE_FAILED)
                    else STARTING
                )
                if state == ELSEWHERE or node_state == NODE_FAILED:
                    self.skipped_nodes.add(text_of(node))
                else:
                    need = DECIDE if self.nothing_is_plain else need_of(pod, state)
                    if need != NOTHING:
                        (<list>lists[need]).append((key, versions[at], value, row))
            self.states[key] = state
            self._counts[state] += 1
        return PodWork(*lists)


cdef Need need_of(Span pod, int state) except *:
    """What a pod on a live node needs. Only a plain pod gets any answer but DECIDE."""
    cdef Span metadata = find(pod, METADATA), spec = find(pod, SPEC), status = find(pod, STATUS), rest, key
    cdef bint is_deleted = False, is_job = False
    cdef uint64_t generation = 0, grace_s = 0
    cdef Py_ssize_t containers = 0
    cdef Field field
    while take_field(&metadata, &field):
        if field.number == META_DELETED:
            is_deleted = True
        elif field.number == META_GRACE_PERIOD:
            grace_s = field.integer
        elif field.number == META_GENERATION:
            generation = field.integer
        elif field.number == META_OWNERS:
            is_job |= same(find(field.payload, 1), JOB)
        elif field.number == META_ANNOTATIONS or field.number == META_LABELS:
            key = find(field.payload, 1)
            if field.number == META_ANNOTATIONS and starts_with(key, OUR_PREFIX):
                return DECIDE
            if key.size > KWOK_STAGE.size and memmem(key.at, key.size, KWOK_STAGE.at, KWOK_STAGE.size):
                return DECIDE
    if state == SUCCEEDED or state == FAILED:
        return DELETE if is_deleted and grace_s else NOTHING
    rest = spec
    while take_field(&rest, &field):
        if field.number in (SPEC_DEADLINE, SPEC_READINESS_GATES, SPEC_EPHEMERAL_CONTAINERS):
            return DECIDE
        containers += field.number == SPEC_CONTAINERS or field.number == SPEC_INIT_CONTAINERS
    if state == STARTING:
        if is_deleted or containers > CONTAINERS_MAX:
            return DECIDE
        if not find(status, POD_START_TIME).size:
            return START
        return START if generation <= 1 and same(lookup(status, POD_CONDITIONS, SANDBOX), FALSE) else DECIDE
    # A deletion raises the generation too.
    if generation > 1 + is_deleted or not same(lookup(status, POD_CONDITIONS, READY), TRUE):
        return DECIDE
    if not (is_deleted or is_job):
        return NOTHING
    if (is_deleted and is_job) or containers > CONTAINERS_MAX or not ends_plainly(spec, status):
        return DECIDE
    if is_deleted:
        return STOP
    return DECIDE if same(find(spec, SPEC_RESTART_POLICY), ALWAYS) or not find(spec, SPEC_RESTART_POLICY).size else COMPLETE


cdef bint ends_plainly(Span spec, Span status) except -1:
    """Whether the pod has only regular containers left, which we started together and which stop at once."""
    cdef Span first = find(status, POD_CONTAINER_STATUSES), rest = status
    cdef Span started = find(find(first, STATUS_STATE), STATE_RUNNING), shared = find(first, STATUS_CONTAINER_ID)
    cdef Field field
    if not (started.size and starts_with(shared, CONTAINERD) and shared.size > SHARED_ID_SIZE):
        return False
    shared.size = SHARED_ID_SIZE
    while take_field(&spec, &field):
        if field.number == SPEC_CONTAINERS or field.number == SPEC_INIT_CONTAINERS:
            if find(field.payload, CONTAINER_RESTART_POLICY).size:
                return False
            if find(find(find(field.payload, CONTAINER_LIFECYCLE), LIFECYCLE_PRE_STOP), HANDLER_SLEEP).size:
                return False
    while take_field(&rest, &field):
        if field.number == POD_OBSERVED_GENERATION and field.integer > 1:
            return False
        if field.number == POD_CONTAINER_STATUSES and not (
            same(find(find(field.payload, STATUS_STATE), STATE_RUNNING), started)
            and starts_with(find(field.payload, STATUS_CONTAINER_ID), shared)
            and not find(field.payload, STATUS_LAST_STATE).size
        ):
            return False
    return same(lookup(status, POD_CONDITIONS, SCHEDULED), TRUE)


def are_healthy(list values not None):
    cdef Py_ssize_t row
    cdef Span status
    found = np.zeros(len(values), np.bool_)
    cdef uint8_t[::1] healthy = found.view(np.uint8)
    for row in range(len(values)):
        if values[row] is None:
            continue
        status = find(span_of(values[row]), STATUS)
        healthy[row] = (
            same(lookup(status, NODE_CONDITIONS, READY), TRUE)
            and same(lookup(status, NODE_CONDITIONS, Span(b"MemoryPressure", 14)), FALSE)
            and same(lookup(status, NODE_CONDITIONS, Span(b"DiskPressure", 12)), FALSE)
            and same(lookup(status, NODE_CONDITIONS, Span(b"PIDPressure", 11)), FALSE)
            and find(status, NODE_CAPACITY).size > 0
            and find(status, NODE_ADDRESSES).size > 0
            and find(find(status, NODE_INFO), INFO_KUBELET_VERSION).size > 0
        )
    return found


def labelled(list values not None, str key not None):
    cdef Span wanted = span_of_text(key)
    return {
        at for at in range(len(values))
        if values[at] is not None and lookup(find(span_of(values[at]), METADATA), META_LABELS, wanted).size
    }
