"""A scheduler that makes offers, alone or as shards, on a cluster in memory."""

import asyncio
from contextlib import asynccontextmanager

from meganode.kube.codec.convert import from_json
from meganode.kube.types import objects_pb2 as pb
from meganode.scheduler.offers.calls import RESERVATION_ANNOTATION, Template
from meganode.scheduler.offers.local import LocalOffers
from tests.support.scheduler.scheduling import pod
from tests.support.scheduler.shards_rig import ShardsRig


def template(**options):
    example = pod("example", **options)
    metadata = {"labels": example["metadata"].get("labels", {})}
    value = from_json(pb.PodTemplateSpec, {"metadata": metadata, "spec": example["spec"]})
    return Template.of(example["metadata"]["namespace"], value)


def taker(name, reservation, **options):
    return pod(name, annotations={RESERVATION_ANNOTATION: reservation}, **options)


class OffersRig(ShardsRig):
    makes_offers = True

    @asynccontextmanager
    async def offering(self, shards=0):
        self._alone = None if shards else LocalOffers()
        async with self.sharded(shards) if shards else self.scheduling(self._alone):
            await self.until(lambda: self.offers._term)
            yield

    @property
    def offers(self):
        return self._alone or self.leader.offers

    async def call(self, method, *arguments):
        task = asyncio.create_task(getattr(self.offers, method)(*arguments))
        await self.until(task.done)
        return task.result()

    async def offered(self, **options):
        return (await self.call("offer", template(**options), 10_000)).count
