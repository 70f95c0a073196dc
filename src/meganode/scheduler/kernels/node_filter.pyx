# cython: boundscheck=False, wraparound=False, cdivision=True, initializedcheck=False
"""Whether a pod fits on given nodes, and why not: as they are, beside nominated pods, or after evictions."""

from meganode.scheduler.kernels.cache cimport Cache
from meganode.scheduler.kernels.scorer cimport PASSED, Candidate

import numpy as np

cdef enum:
    _NO_VICTIMS = -2

NO_VICTIMS = _NO_VICTIMS


cdef class NodeFilter:
    def __cinit__(self, ResourceScorer resources not None, Scorer scorer not None, *args, **kwargs):
        # Cython calls this with all of a subclass's arguments.
        self.resources, self._scorer, self.node_index = resources, scorer, resources.node_index

    def passes(self, int32_t row):
        cdef Candidate candidate
        candidate.row, candidate.group = row, self.node_index.rows[row].group
        self._scorer.set_limits()
        return self.resources.fits(row) and self._scorer.first_failure(&candidate) == PASSED

    def passes_beside(self, Cache cache not None, int32_t row, list nominees not None):
        cdef int64_t shortages = 0
        if not cache.suspended:
            self._scorer.decide_skips()
        if self._verdict(row, &shortages) != PASSED or shortages:
            return False
        if not nominees:
            return True
        cache.use_all(nominees, row, 1)
        cdef bint passes = self._verdict(row, &shortages) == PASSED and not shortages
        cache.use_all(nominees, row, -1)
        return passes

    def filter_nominated(self, Cache cache not None, dict nominees not None, int32_t priority, str key, bint evicting):
        rows, failures = np.empty(len(nominees), np.int32), np.empty(len(nominees), np.int32)
        shortages, alone = np.empty(len(nominees), np.int64), np.empty(len(nominees), np.uint8)
        cdef int32_t[::1] row_at = rows, failure_at = failures
        cdef int64_t[::1] shortage_at = shortages
        cdef unsigned char[::1] alone_at = alone
        cdef Py_ssize_t found = 0
        cdef int32_t row
        self._scorer.decide_skips()
        for name, pods in nominees.items():
            row = cache.rows.find(name)
            if row < 0 or self.node_index.rows[row].group < 0:
                continue
            competitors = cache.competitors(pods, priority, key)
            if not competitors or (evicting and not cache.suspend_below(row, priority, -1)):
                continue
            alone_at[found] = self._verdict(row, &shortage_at[found]) == PASSED and not shortage_at[found]
            cache.use_all(competitors, row, 1)
            row_at[found], failure_at[found] = row, self._verdict(row, &shortage_at[found])
            cache.use_all(competitors, row, -1)
            if evicting:
                cache.suspend_below(row, priority, 1)
            found += failure_at[found] != PASSED or shortage_at[found] != 0
        return rows[:found], failures[:found], shortages[:found], alone[:found].view(np.bool_)

    cdef int32_t _verdict(self, int32_t row, int64_t* shortages) noexcept:
        cdef Candidate candidate
        candidate.row, candidate.group = row, self.node_index.rows[row].group
        self._scorer.set_limits()
        self._scorer.lift_skipped_limits()
        shortages[0] = self.resources.shortages(row)
        return self._scorer.first_failure(&candidate)

    def filter(self, const int32_t[::1] rows, Cache cache not None, without_below=None):
        first_failures, shortages = np.empty(len(rows), np.int32), np.zeros(len(rows), np.int64)
        cdef int32_t[::1] first_failure = first_failures
        cdef int64_t[::1] shortage = shortages
        cdef bint evicting = without_below is not None
        cdef int64_t priority = without_below if evicting else 0
        cdef Candidate candidate
        cdef Py_ssize_t at
        self._scorer.set_limits()
        for at in range(len(rows)):
            candidate.row, candidate.group = rows[at], self.node_index.rows[rows[at]].group
            if evicting:
                if not cache.suspend_below(rows[at], priority, -1):
                    first_failure[at] = _NO_VICTIMS
                    continue
                self._scorer.set_limits()
            first_failure[at], shortage[at] = self._scorer.first_failure(&candidate), self.resources.shortages(rows[at])
            if evicting:
                cache.suspend_below(rows[at], priority, 1)
        return first_failures, shortages

    def capacity(self, const int32_t[::1] rows, Cache cache not None, without_below=None):
        result = np.empty(len(rows), np.int32)
        cdef int32_t[::1] copies = result
        cdef bint evicting = without_below is not None
        cdef int64_t priority = without_below if evicting else 0
        cdef Py_ssize_t at
        for at in range(len(rows)):
            if evicting:
                cache.suspend_below(rows[at], priority, -1)
            copies[at] = self.resources.copies(rows[at])
            if evicting:
                cache.suspend_below(rows[at], priority, 1)
        return result
