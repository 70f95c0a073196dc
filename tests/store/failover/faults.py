"""The faults. Each lasts until the store works again without what failed, and is then mended."""

import json
import time

from tests.support.store.engines import EtcdCluster


class Faults:
    def __init__(self, group, engine, traffics, randomness):
        """There is a Traffic for each keyspace."""
        self._group = group
        self._engine = engine
        self._traffics = traffics
        self._random = randomness

    def every_kind(self):
        kinds = [
            self.kill_leader,
            self.freeze_leader,
            self.cut_leader_off,
            self.stall_leader_link,
            self.lose_engine_replies,
            self.kill_engine_member,
            self.stop_leader,
            self.kill_every_store,
        ]
        return self._random.sample(kinds, len(kinds))

    def inflict(self, fault):
        fault(self._group.leader())
        self._group.start()
        self._wait_for_writes(self._group.members)

    def kill_leader(self, leader):
        leader.kill()
        self._wait_for_successor(leader)

    def stop_leader(self, leader):
        assert leader.stop() == 0
        self._wait_for_successor(leader)

    def freeze_leader(self, leader):
        leader.freeze()
        self._outlast(leader)
        leader.thaw()

    def cut_leader_off(self, leader):
        leader.link.cut()
        self._outlast(leader)
        leader.link.mend()

    def stall_leader_link(self, leader):
        leader.link.stall()
        self._outlast(leader)
        leader.link.mend()

    def lose_engine_replies(self, leader):
        """An append reaches the engine, and the leader never learns so."""
        leader.link.stall_replies()
        time.sleep(self._random.uniform(0.1, 1.5) * self._group.election_timeout_s)
        leader.link.cut()
        leader.link.mend()

    def kill_engine_member(self, _):
        """etcd loses its leader and carries on. PostgreSQL has one server, which recovers."""
        if isinstance(self._engine, EtcdCluster):
            self._engine_leader().kill()
            self._wait_for_writes(self._group.members)
        else:
            self._engine.kill()
        self._engine.start()

    def kill_every_store(self, _):
        self._group.kill()

    def _wait_for_writes(self, members):
        for traffic in self._traffics:
            traffic.wait_for_writes(members)

    def _wait_for_successor(self, leader):
        self._group.leader(other_than=leader)
        self._wait_for_writes([member for member in self._group.members if member is not leader])

    def _outlast(self, leader):
        """Leaves time for calls to reach the old leader after its successor has changed the keys."""
        self._wait_for_successor(leader)
        time.sleep(self._random.uniform(0.5, 1))

    def _engine_leader(self):
        statuses = json.loads(self._engine.etcdctl("endpoint", "status", "-w", "json"))
        leaders = {
            s["Endpoint"] for s in statuses if s["Status"].get("leader") == s["Status"]["header"]["member_id"]
        }
        return max(self._engine.members, key=lambda member: member.url in leaders)
