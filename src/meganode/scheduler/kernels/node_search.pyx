# cython: boundscheck=False, wraparound=False, cdivision=True, initializedcheck=False
"""One decision: list the feasible nodes, score them, and find the best, without visiting each.

A *subset* is a bucket, or a node group's unmarked rows, that passes the filters. Its nodes differ only in
resources and images, so everything else is scored once for it. Subsets that score alike share a *candidate*. A search
"by row" has no subsets, and a candidate for each node, so it suits few nodes.

A *favoured* row, such as one in a preferred rack, has a higher static score than its group. It gets a
candidate of its own. It can stay in its subset too, as counting it there for less changes nothing.
"""

cimport cython
from cpython.ref cimport PyObject
from libc.stdint cimport INT32_MAX, INT64_MAX, INT64_MIN, int32_t, int64_t
from libc.stdlib cimport free
from libc.string cimport memset

from meganode.scheduler.kernels.buckets cimport Buckets, GroupStats, Range
from meganode.scheduler.kernels.containers cimport prefetch, reserve, search_sorted, zeroed
from meganode.scheduler.kernels.counters cimport FINE, Best, Bucket, Counter, Overlay
from meganode.scheduler.kernels.feasible_domains cimport FeasibleDomains
from meganode.scheduler.kernels.node_filter cimport NodeFilter
from meganode.scheduler.kernels.node_index cimport NodeGroup
from meganode.scheduler.kernels.scorer cimport MIRRORED, PASSED, TREE_SCORES, Candidate, Scorer
from meganode.scheduler.kernels.cache cimport Cache, PodInfo
from meganode.scheduler.kernels.resources cimport FITS_ALL, FITS_NONE, ResourceScorer

import numpy as np


cdef struct Subset:
    int32_t member
    int32_t bucket  # -1 for the unmarked rows.
    int32_t mark
    int32_t candidate
    int64_t ceiling  # As last seen, of the resource scores. INT64_MAX if it must be looked up.


cdef struct CandidateRef:
    # The candidate for a context and a mark, valid only within one listing of the subsets.
    int64_t listing
    int32_t candidate


# Scratch that all searches share. A decision never calls back into Python.
cdef Candidate* candidates = NULL
cdef Subset* subsets = NULL
cdef CandidateRef* refs = NULL
cdef int32_t candidate_capacity = 0, subset_capacity = 0, ref_capacity = 0
cdef int64_t listings = 0


@cython.final
cdef class NodeSearch(NodeFilter):
    cdef Overlay overlay
    cdef Buckets buckets
    cdef const int32_t[::1] members, favoured
    cdef int32_t favoured_count
    cdef list fine_spreads
    cdef bint by_row
    cdef GroupStats* group_stats  # By member.
    cdef int32_t contexts, subset_count, turn, row_turn
    # The last choice: its subset, its row, and the next row of that row's leaf.
    cdef int32_t chosen, chosen_row, next_equal
    cdef bint counted  # `feasible` is up to date, but for the chosen group.
    cdef Range feasible
    cdef int64_t locality_version

    def __cinit__(self, ResourceScorer resources not None, Scorer scorer not None, Overlay overlay, members,
                  favoured=None):
        cdef int32_t member, at
        cdef dict contexts = {}
        self.overlay, self.members, self.by_row = overlay, members, overlay is None
        if not self.by_row:
            self.buckets = Buckets(resources, overlay)
            scorer.follow(overlay.counters)
            self.group_stats = <GroupStats*>zeroed(len(members), sizeof(GroupStats))
            for member in range(len(members)):
                context = scorer.context(member, self.members[member])
                self.group_stats[member].context = contexts.setdefault(context, len(contexts))
            self.contexts = len(contexts)
            self.favoured, self.favoured_count = favoured, 0 if favoured is None else len(favoured)
            self.fine_spreads = [
                FeasibleDomains(resources, scorer, at, members)
                for at in range(scorer.spreads_start, scorer.spreads_end)
                if (<Counter>scorer.terms[at].counter).domains.level == FINE
            ] or None

    def __dealloc__(self):
        free(self.group_stats)

    def place(self, Cache cache not None, PodInfo info not None, keys):
        cdef list wanted = keys if type(keys) is list else list(keys), nodes = []
        cdef int32_t row, slot
        cdef Py_ssize_t at
        cdef bint again = False
        for at in range(len(wanted)):
            if at + 2 < len(wanted):
                prefetch(<PyObject*>wanted[at + 2])
                cache.slots.preload(wanted[at + 1])
            slot = cache.slots.find(wanted[at])
            if slot >= 0:
                row = cache.pods[slot].row
            else:
                row = self._choose(again)
                if row < 0:
                    break
                cache.add(wanted[at], info, row)
                again = self._scorer.local and not self.by_row and not self.favoured_count
                if again:
                    cache.preload(self.next_equal)
            nodes.append(cache.names.get(row))
        return nodes

    def choose(self):
        return self._choose(False)

    def choose_among(self, rows):
        cdef Candidate* candidate
        cdef int32_t row, at, found = 0
        cdef bint by_row = self.by_row
        reserve(&candidates, &candidate_capacity, len(rows), sizeof(Candidate))
        self._scorer.set_limits()
        for row in rows:
            candidate = &candidates[found]
            candidate.row, candidate.group = row, self.node_index.rows[row].group
            candidate.member = self._member(row if by_row else candidate.group)
            if candidate.member >= 0 and self.resources.fits(row) and self._scorer.admits(candidate):
                at = search_sorted(&self.favoured[0], self.favoured_count, row) if self.favoured_count else -1
                if at >= 0:
                    candidate.member = len(self.members) + at
                found += self._scorer.first_failure(candidate) == PASSED
        if found < 2:
            return candidates[0].row if found else -1
        self._follow_images()
        self._scorer.candidates, self._scorer.found, self.by_row = candidates, found, True
        try:
            self._score(True)
        finally:
            self.by_row = by_row
        return self._best_candidate(0).row

    cdef inline int32_t _member(self, int32_t id) noexcept:
        """The position of a group or row among the members, or -1."""
        return search_sorted(&self.members[0], len(self.members), id)

    def groups_with_capacity(self):
        self.node_index.flush()
        return [
            group
            for group in self.members
            if self.node_index.groups[group].root >= 0
            and self.resources.box_fit(&self.node_index.branches[self.node_index.groups[group].root]) != FITS_NONE
        ]

    def scores(self):
        cdef int32_t at, own = self._scorer.score_count
        if not self.by_row:
            raise RuntimeError("only a search that goes by row can list scores")
        self._follow_images()
        self._scorer.set_limits()
        self._list_rows()
        table = np.zeros((self._scorer.found, own + TREE_SCORES), np.int64)
        cdef int64_t[:, ::1] view = table
        if self._scorer.found:
            self._scorer.report = &view[0, 0]
            self._score(True)
            self._scorer.report = NULL
        for at in range(self._scorer.found):
            view[at, own] = self.resources.fit_score(candidates[at].row)
            view[at, own + 1] = self.resources.balance_score(candidates[at].row)
            view[at, own + 2] = self.resources.locality_score(candidates[at].row)
        return [candidates[at].row for at in range(self._scorer.found)], table

    cdef int32_t _choose(self, bint again) except -2:
        """`again` says that nothing has happened since the last choice, but for a pod going there."""
        if not again:
            self._follow_images()
        self._scorer.set_limits()
        if self.by_row:
            self._list_rows()
        else:
            self.node_index.flush()
            self._scorer.marks = self.overlay.counts
            again = again and self._has_same_subsets()
            if not again:
                self._list_subsets()
        if self._scorer.found == 0:
            return -1
        cdef int32_t of_subsets = self._scorer.found
        if self.favoured_count:
            self._list_favoured()
        cdef bint exact = self._score(not again)
        if self.by_row:
            return self._best_candidate(0).row
        if not self._search_subsets(of_subsets).sure and not exact:
            self._resolve_doubt()
            self._scorer.score()
            self._search_subsets(of_subsets)
        self.buckets.promote()
        return self.chosen_row

    cdef int _follow_images(self) except -1:
        """An image's score depends on how many nodes hold it, so one node's change outdates every group's memos."""
        cdef int32_t member
        if self.resources.locality is None:
            return 0
        self.resources.locality.refresh()
        if self.locality_version != self.resources.locality.version and not self.by_row:
            self.locality_version = self.resources.locality.version
            self.buckets.forget()
            for member in range(len(self.members)):
                self.group_stats[member].version = 0
        return 0

    # Listing

    cdef int _list_rows(self) except -1:
        cdef Candidate* candidate
        cdef int32_t member, found = 0
        reserve(&candidates, &candidate_capacity, len(self.members), sizeof(Candidate))
        for member in range(len(self.members)):
            candidate = &candidates[found]
            candidate.member, candidate.row = member, self.members[member]
            candidate.group = self.node_index.rows[candidate.row].group
            found += self.resources.fits(candidate.row) and self._scorer.first_failure(candidate) == PASSED
        self._scorer.candidates, self._scorer.found = candidates, found
        return 0

    cdef int _list_favoured(self) except -1:
        cdef Candidate* candidate
        cdef int32_t at, found = self._scorer.found
        reserve(&candidates, &candidate_capacity, found + self.favoured_count, sizeof(Candidate))
        for at in range(self.favoured_count):
            candidate = &candidates[found]
            candidate.member, candidate.row = len(self.members) + at, self.favoured[at]
            candidate.group = self.node_index.rows[candidate.row].group
            found += self.resources.fits(candidate.row) and self._scorer.first_failure(candidate) == PASSED
        self._scorer.candidates, self._scorer.found = candidates, found
        return 0

    cdef int _list_subsets(self) except -1:
        global listings
        cdef int32_t at, found = 0, marks = self.overlay.mark_count, before = ref_capacity
        cdef CandidateRef* ref
        reserve(&subsets, &subset_capacity, len(self.members) + self.overlay.bucket_count, sizeof(Subset))
        self.subset_count, self.counted = 0, False
        for at in range(len(self.members)):
            self.subset_count = self._list_group(at, self.subset_count)
        reserve(&candidates, &candidate_capacity, self.subset_count, sizeof(Candidate))
        reserve(&refs, &ref_capacity, <int64_t>self.contexts * marks, sizeof(CandidateRef))
        memset(&refs[before], 0, (ref_capacity - before) * sizeof(CandidateRef))
        listings += 1
        for at in range(self.subset_count):
            ref = &refs[self.group_stats[subsets[at].member].context * marks + subsets[at].mark]
            if ref.listing != listings:
                ref.listing, ref.candidate = listings, found
                self._describe(&candidates[found], subsets[at].member, subsets[at].mark)
                found += 1
            subsets[at].candidate = ref.candidate
        self._scorer.candidates, self._scorer.found = candidates, found
        return 0

    cdef bint _has_same_subsets(self) except -1:
        """Lists the chosen group afresh, past the end, to see whether the last listing still stands."""
        cdef int32_t member = subsets[self.chosen].member, start = self.chosen, at
        cdef const Subset* fresh
        self.buckets.carry_over(
            &self.group_stats[member], self.members[member], subsets[self.chosen].bucket, self.chosen_row, self.next_equal
        )
        while start > 0 and subsets[start - 1].member == member:
            start -= 1
        reserve(&subsets, &subset_capacity, self.subset_count + self.overlay.bucket_count + 1, sizeof(Subset))
        cdef int32_t end = start + self._list_group(member, self.subset_count) - self.subset_count
        if end > self.subset_count or (end < self.subset_count and subsets[end].member == member):
            return False
        for at in range(start, end):
            fresh = &subsets[self.subset_count + at - start]
            if subsets[at].member != member or subsets[at].bucket != fresh.bucket or subsets[at].mark != fresh.mark:
                return False
            subsets[at].ceiling = INT64_MAX
        return True

    cdef int32_t _list_group(self, int32_t member, int32_t end) noexcept:
        """Writes a group's subsets from `end` on, and returns the new end."""
        cdef int32_t number = self.members[member], marked = 0, at = self.overlay.first_buckets[number]
        cdef const NodeGroup* group = &self.node_index.groups[number]
        cdef GroupStats* stats = &self.group_stats[member]
        cdef Bucket* bucket
        cdef bint unchecked
        if self._scorer.spreads_start and self._scorer.rejects_group(number):
            return end
        if stats.version != group.version:
            self.buckets.refresh(stats, group)
        if stats.fit == FITS_NONE:
            return end
        while at >= 0:
            bucket = &self.overlay.buckets[at]
            marked += bucket.size
            if self._passes(member, bucket.mark) and self.buckets.has_capacity(bucket, stats, group):
                subsets[end] = Subset(member=member, bucket=at, mark=bucket.mark, candidate=0, ceiling=INT64_MAX)
                end += 1
            at = bucket.next
        if self.node_index.branches[group.root].rows > marked and self._passes(member, 0):
            # If no score is normalised, nothing depends on its having capacity, and the search will find out.
            unchecked = stats.fit == FITS_ALL or not self._scorer.normalises
            if unchecked or self.buckets.has_unmarked_capacity(stats, number, marked):
                subsets[end] = Subset(member=member, bucket=-1, mark=0, candidate=0, ceiling=INT64_MAX)
                end += 1
        return end

    cdef inline bint _describe(self, Candidate* candidate, int32_t member, int32_t mark) noexcept:
        """Tells whether it passes the static filters."""
        candidate.member, candidate.group, candidate.row = member, self.members[member], -1
        candidate.counts = mark * self.overlay.width
        return self._scorer.admits(candidate)

    cdef inline bint _passes(self, int32_t member, int32_t mark) noexcept:
        cdef Candidate candidate
        return self._describe(&candidate, member, mark) and self._scorer.first_failure(&candidate) == PASSED

    # Scoring

    cdef bint _score(self, bint relisted) except -1:
        """False if it has left a doubt about fine domains, which matters only if the winner is not `sure`."""
        cdef Scorer scorer = self._scorer
        cdef bint exact = scorer.spreads_start == scorer.spreads_end or self._estimate_spread(relisted)
        if not exact and (self.fine_spreads is None or scorer.scores[scorer.spread].normalizer != MIRRORED):
            self._resolve_doubt()
            exact = True
        scorer.score()
        return exact

    cdef bint _estimate_spread(self, bint relisted) except -1:
        """Tells whether the bounds on the feasible nodes and domains settle every raw score."""
        cdef Range nodes = Range(0, 0)
        if relisted or not self._scorer.counts_nodes:
            self._scorer.pre_score(self.by_row)
            self.counted = False
        if self._scorer.counts_nodes:
            nodes = self._count_feasible(False)
        if self.fine_spreads is not None and not self.by_row:
            for domains in self.fine_spreads:
                (<FeasibleDomains>domains).estimate()
        return self._scorer.add_up_spread(nodes.least, nodes.most)

    cdef int _resolve_doubt(self) except -1:
        cdef int64_t nodes = self._count_feasible(True).least if self._scorer.counts_nodes else 0
        if self._scorer.add_up_spread(nodes, nodes):
            return 0
        for domains in self.fine_spreads:
            (<FeasibleDomains>domains).recount()
        if not self._scorer.add_up_spread(nodes, nodes):
            for domains in self.fine_spreads:
                (<FeasibleDomains>domains).settle()
            self._scorer.add_up_spread(nodes, nodes)
        return 0

    cdef Range _count_feasible(self, bint exactly) noexcept:
        """How many rows are feasible, leaving out those that the spread score ignores."""
        cdef int32_t at
        cdef int64_t rows = 0
        cdef Range old
        if self.by_row:
            for at in range(self._scorer.found):
                rows += not candidates[at].ignored
            return Range(rows, rows)
        if self.counted and not exactly:
            if not candidates[subsets[self.chosen].candidate].ignored:
                old = self.group_stats[subsets[self.chosen].member].feasible
                self.feasible = Range(self.feasible.least - old.least, self.feasible.most - old.most)
                self._count_group(subsets[self.chosen].member, False)
            return self.feasible
        self.feasible, self.counted = Range(0, 0), True
        for at in range(self.subset_count):
            if (at == 0 or subsets[at - 1].member != subsets[at].member) and not candidates[subsets[at].candidate].ignored:
                self._count_group(subsets[at].member, exactly)
        return self.feasible

    cdef void _count_group(self, int32_t member, bint exactly) noexcept:
        """Counts the whole group and subtracts the buckets that fail, or else adds up those that pass."""
        cdef const NodeGroup* group = &self.node_index.groups[self.members[member]]
        cdef GroupStats* stats = &self.group_stats[member]
        cdef bint passes = self._passes(member, 0)
        cdef Range part = self.buckets.count_group(stats, group, exactly) if passes else Range(0, 0)
        cdef bint marks_matter = self._scorer.spreads_start or self._scorer.variants.counter != NULL
        cdef int32_t rows, at = self.overlay.first_buckets[self.members[member]] if marks_matter else -1
        while at >= 0:
            if self._passes(member, self.overlay.buckets[at].mark) != passes:
                rows = self.buckets.count(&self.overlay.buckets[at], stats, group, INT32_MAX)
                rows = -rows if passes else rows
                part = Range(part.least + rows, part.most + rows)
            at = self.overlay.buckets[at].next
        stats.feasible = Range(max(1, part.least), part.most)
        self.feasible = Range(self.feasible.least + stats.feasible.least, self.feasible.most + stats.feasible.most)

    # Choosing. Ties rotate, so that equal nodes fill evenly.

    cdef const Candidate* _best_candidate(self, int32_t first) noexcept:
        """Of those from `first` on, which are each a row. Its base then includes the resource scores."""
        cdef int32_t count = self._scorer.found - first, step
        cdef Candidate* candidate
        cdef const Candidate* best = NULL
        self.row_turn = (self.row_turn + 1) % count
        for step in range(self.row_turn, self.row_turn + count):
            candidate = &candidates[first + step - (count if step >= count else 0)]
            candidate.base += self.resources.score(candidate.row)
            if best == NULL or candidate.base > best.base:
                best = candidate
        return best

    cdef const Candidate* _search_subsets(self, int32_t first_favoured) noexcept:
        """Searches the subset with the highest bound, and then any that could still beat what it found.

        Returns the winner's candidate, which may be a favoured row's.
        """
        cdef const Candidate* rival = NULL
        if self._scorer.found > first_favoured:
            rival = self._best_candidate(first_favoured)
        cdef Subset* listed = subsets
        cdef const Candidate* scored = candidates
        cdef int32_t count = self.subset_count, turn, step, at, likeliest = 0
        cdef int64_t highest = INT64_MIN, total
        turn = self.turn = self.turn + 1 if self.turn + 1 < count else 0
        for step in range(count):
            at = turn + step - (count if turn + step >= count else 0)
            if listed[at].ceiling == INT64_MAX:
                listed[at].ceiling = self._first_ceiling(&listed[at])
            total = scored[listed[at].candidate].base + listed[at].ceiling
            if total > highest:
                highest, likeliest = total, at
        self.chosen_row = -1 if rival == NULL else rival.row
        cdef int64_t best = self._search_subset(likeliest, INT64_MIN if rival == NULL else rival.base)
        for at in range(count if best < highest else 0):
            if scored[listed[at].candidate].base + listed[at].ceiling > best:
                best = self._search_subset(at, best)
        if self.chosen_row >= 0:
            self.next_equal = self.node_index.rows[self.chosen_row].next
        if rival != NULL and best == rival.base:
            return rival
        return &scored[listed[self.chosen if self.chosen_row >= 0 else likeliest].candidate]

    cdef int64_t _search_subset(self, int32_t at, int64_t best) noexcept:
        """Chooses the subset's best row if that beats `best`, and returns the best total so far."""
        cdef Subset* subset = &subsets[at]
        cdef Best* known = self._known(subset)
        cdef int64_t base = candidates[subset.candidate].base
        cdef const Bucket* bucket = &self.overlay.buckets[subset.bucket] if subset.bucket >= 0 else NULL
        cdef int64_t floor = -1 if self.chosen_row < 0 else max(-1, best - base)
        if self.buckets.beats(known, self.members[subset.member], bucket, floor):
            best, self.chosen, self.chosen_row = base + known.ceiling, at, known.row
        subset.ceiling = known.ceiling
        return best

    cdef int64_t _first_ceiling(self, const Subset* subset) noexcept:
        cdef Best* known = self._known(subset)
        cdef GroupStats* stats = &self.group_stats[subset.member]
        cdef const NodeGroup* group = &self.node_index.groups[self.members[subset.member]]
        if known.ceiling == INT64_MAX:
            if stats.ceiling == INT64_MAX:
                self.resources.focus(group)
                stats.ceiling = self.resources.ceiling(&self.node_index.branches[group.root])
            known.ceiling = stats.ceiling
        return known.ceiling

    cdef inline Best* _known(self, const Subset* subset) noexcept:
        if subset.bucket < 0:
            return &self.group_stats[subset.member].best
        return &self.overlay.buckets[subset.bucket].memo.best
