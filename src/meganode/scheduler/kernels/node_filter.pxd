from libc.stdint cimport int32_t, int64_t

from meganode.scheduler.kernels.node_index cimport NodeIndex
from meganode.scheduler.kernels.resources cimport ResourceScorer
from meganode.scheduler.kernels.scorer cimport Scorer


cdef class NodeFilter:
    cdef ResourceScorer resources
    cdef Scorer _scorer
    cdef NodeIndex node_index

    cdef int32_t _verdict(self, int32_t row, int64_t* shortages) noexcept
