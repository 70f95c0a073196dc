"""Runs a command, the storage suite, with each case as a tenant of one store that another tenant floods."""

import os
import subprocess
import sys
import tempfile
import threading
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor

from aetcd import rpc as pb

from tests.support.store.independent_client import EVERYTHING, TIMEOUT_S
from tests.support.store.tenants import Tenants

CASES = [f"case-{number}" for number in range(100)]
FLOODER = "flooder"
_CALLS_IN_FLIGHT = 64


def flood(client, stopping):
    """Writes and lists the suite's own prefix, compacts, and has a watcher that never reads."""
    requests = [(client.kv.Range, pb.RangeRequest(**EVERYTHING))]
    for batch in range(50):
        keys = (b"/pods/flood/%d-%d" % (batch, number) for number in range(100))
        puts = [{"request_put": {"key": key, "value": bytes(500)}} for key in keys]
        requests.append((client.kv.Txn, pb.TxnRequest(success=puts)))
    calls, outcomes = deque(), Counter()
    with client.watch(**EVERYTHING):
        while not stopping.is_set():
            for method, request in requests:
                calls.append(method.future(request, TIMEOUT_S))
                if len(calls) > _CALLS_IN_FLIGHT:
                    outcomes[calls.popleft().code().name] += 1
            revision = client.kv.Range.future(pb.RangeRequest(key=b"any"), TIMEOUT_S)
            if not revision.exception():
                compaction = pb.CompactionRequest(revision=revision.result().header.revision)
                calls.append(client.kv.Compact.future(compaction, TIMEOUT_S))
    return outcomes


def main():
    with tempfile.TemporaryDirectory() as directory:
        tenants, stopping = Tenants(directory, FLOODER, *CASES), threading.Event()
        [keys] = {tenants.pair(name).key.parent for name in CASES}
        with (
            tenants.store("--watch-progress-notify-interval", "1s") as store,
            store.client(tenants.credentials(FLOODER)) as flooder,
            ThreadPoolExecutor(1) as pool,
        ):
            flooding = pool.submit(flood, flooder, stopping)
            environment = {"CONFORMANCE_TENANTS_URL": store.url, "CONFORMANCE_TENANTS_KEYS": str(keys)}
            try:
                status = subprocess.run(sys.argv[1:], env=os.environ | environment).returncode
            finally:
                stopping.set()
            outcomes = flooding.result()
    print(f"the flooding tenant's calls: {dict(outcomes)}")
    assert outcomes["OK"]
    sys.exit(status)


if __name__ == "__main__":
    main()
