# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""Picks out the pods that need admission, a Secret or a ConfigMap, so that the others run no Python."""

from meganode.wire.protowire cimport Field, Span, bytes_of, find, same, span_of, take_field, text_of

# Field numbers, as in kube/types/tables/.
cdef enum:
    METADATA = 1
    SPEC = 2
    STATUS = 3
    META_UID = 5
    META_GENERATION = 7
    META_DELETION_TIME = 9
    SPEC_VOLUMES = 1
    SPEC_CONTAINERS = 2
    SPEC_NODE_NAME = 10
    SPEC_SCHEDULER_NAME = 19
    SPEC_INIT_CONTAINERS = 20
    VOLUME_SOURCE = 2
    SOURCE_SECRET = 6
    SOURCE_CONFIG_MAP = 19
    SOURCE_PROJECTED = 26
    PROJECTED_SOURCES = 1
    PROJECTION_SECRET = 1
    PROJECTION_CONFIG_MAP = 3
    CONTAINER_ENV = 7
    CONTAINER_ENV_FROM = 19
    ENV_VALUE_FROM = 3
    FROM_CONFIG_MAP = 3
    FROM_SECRET = 4
    POD_PHASE = 1
    POD_CONDITIONS = 2
    POD_START_TIME = 7

cdef Span DEFAULT_SCHEDULER = Span(b"default-scheduler", 17), ROOT_CA = Span(b"kube-root-ca.crt", 16)
cdef Span POD_SCHEDULED = Span(b"PodScheduled", 12), TRUE = Span(b"True", 4), PENDING = Span(b"Pending", 7)
cdef Span SUCCEEDED = Span(b"Succeeded", 9), FAILED = Span(b"Failed", 6)


def occupancy(bytes pod):
    cdef Span whole = span_of(pod), phase = find(find(whole, STATUS), POD_PHASE)
    cdef Span node = find(find(whole, SPEC), SPEC_NODE_NAME), metadata = find(whole, METADATA)
    cdef Span uid = Span(NULL, 0)
    cdef Field field
    cdef bint is_edited = False, is_deleted = False
    if not node.size or same(phase, SUCCEEDED) or same(phase, FAILED):
        return None
    while take_field(&metadata, &field):
        if field.number == META_UID:
            uid = field.payload
        is_edited |= field.number == META_GENERATION and field.integer > 1
        is_deleted |= field.number == META_DELETION_TIME
    return text_of(node), bytes_of(uid), is_edited, is_deleted


cpdef bint is_unscheduled(bytes pod) except -1:
    cdef Span status = find(span_of(pod), STATUS), scheduler
    cdef Field field
    cdef bint was_bound = False
    while take_field(&status, &field):
        if field.number == POD_START_TIME:
            return False
        if field.number == POD_PHASE and field.payload.size and not same(field.payload, PENDING):
            return False
        # A binding sets this condition. A pod that was created with its node's name has none.
        if field.number == POD_CONDITIONS and same(find(field.payload, 1), POD_SCHEDULED):
            was_bound = same(find(field.payload, 2), TRUE)
    if not was_bound:
        return True
    scheduler = find(find(span_of(pod), SPEC), SPEC_SCHEDULER_NAME)
    return scheduler.size and not same(scheduler, DEFAULT_SCHEDULER)


cpdef bint has_references(bytes pod) except -1:
    cdef Span spec = find(span_of(pod), SPEC)
    cdef Field field
    while take_field(&spec, &field):
        if field.number == SPEC_VOLUMES:
            if volume_refers(find(field.payload, VOLUME_SOURCE)):
                return True
        elif field.number == SPEC_CONTAINERS or field.number == SPEC_INIT_CONTAINERS:
            if container_refers(field.payload):
                return True
    return False


cdef bint volume_refers(Span source) except -1:
    cdef Field field, projection
    cdef Span config_map
    while take_field(&source, &field):
        if field.number == SOURCE_SECRET or field.number == SOURCE_CONFIG_MAP:
            return True
        while field.number == SOURCE_PROJECTED and take_field(&field.payload, &projection):
            if projection.number != PROJECTED_SOURCES:
                continue
            if find(projection.payload, PROJECTION_SECRET).at != NULL:
                return True
            config_map = find(projection.payload, PROJECTION_CONFIG_MAP)
            if config_map.at != NULL and not same(find(find(config_map, 1), 1), ROOT_CA):
                return True
    return False


cdef bint container_refers(Span container) except -1:
    cdef Field field
    cdef Span source
    while take_field(&container, &field):
        if field.number == CONTAINER_ENV_FROM:
            return True
        if field.number == CONTAINER_ENV:
            source = find(field.payload, ENV_VALUE_FROM)
            if find(source, FROM_CONFIG_MAP).at != NULL or find(source, FROM_SECRET).at != NULL:
                return True
    return False


def unscheduled(list pods not None):
    cdef Py_ssize_t at
    return [at for at in range(len(pods)) if is_unscheduled(pods[at][2])]


def with_references(list pods not None):
    cdef Py_ssize_t at
    return [at for at in range(len(pods)) if has_references(pods[at][2])]
