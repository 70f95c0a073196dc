"""What a partition is asked, and what it answers."""

import msgspec

from meganode.scheduler.engine import Counting, Footprint, GangCount, Limits, Rule, Values, Victim, Within
from meganode.scheduler.framework.gangs.preemption.goal import Sample
from meganode.scheduler.framework.gangs.preemption.table import Names


class Message(msgspec.Struct, array_like=True, tag=True, gc=False):
    pass


class Pod(msgspec.Struct, array_like=True, gc=False):
    key: str
    version: int
    value: bytes


class Shape(msgspec.Struct, array_like=True, gc=False):
    """Pods that must get the same answer."""

    name: str
    example: Pod


class Offer(Message):
    """How many such pods fit, by domain?"""

    shape: Shape
    count: int
    """0 asks only where they could go if there were room, which costs no pass over the nodes."""
    keys: tuple[str, ...] = ()
    """The labels that make the domains, besides those of the pod's own rules."""
    within: Within = ()
    evicting: bool = False
    """Whether to count the room that pods of lower priority take."""
    watch: bool = False
    """Whether to give the shape's name in `Partition.take_woken`, once more may fit."""
    nominees: list[str] = []
    """As in `Reserve`."""


class Offered(Message):
    keys: tuple[str, ...]
    domains: list[Values]
    capacities: list[int]
    """At most so many fit. A reservation tells for certain."""
    score: int
    """Of the best node."""
    rules: list[Rule]
    may_be_first: bool
    node_count: int
    footprint: Footprint


class Reserve(Message):
    """Hold room for as many as fit of so many pods in each of these domains."""

    id: int
    shape: Shape
    shares: list[tuple[Within, int]]
    limits: Limits
    hold_s: float
    pods: list[Pod] = []
    """One for each place in the shares. Without them, the partition supplies its own."""
    nominees: list[str] = []
    """Members of the pods' gang. The room that is kept for them is open to these pods."""


class Reserved(Message):
    counts: list[int]
    """For each share. If all are 0, there is nothing to commit or release."""
    nodes: dict[str, str]
    """By pod, if the request listed them."""


class Commit(Message):
    """The pods are coming."""

    id: int


class Release(Message):
    """They are not."""

    id: int


class Explain(Message):
    """Why does this pod not fit, given the whole cluster's counts, and what would preemption cost?"""

    shape: Shape
    rules: list[Rule]
    limits: Limits
    evict: bool = False
    """Whether to carry out that preemption. It does not if a victim has a gang."""
    gangs: dict[str, GangCount] = {}
    """Over all partitions. Any other gang is taken to have members to spare."""


class Preempt(Message):
    """What would it cost to make room for all of these pods?"""

    pods: list[Pod]
    within: Within
    evict: bool = False
    gangs: dict[str, GangCount] = {}
    """Only to show which names are no gang. No member of any other is a victim."""


class Explained(Message):
    fits: bool = False
    """Whether there is room after all."""
    message: str = ""
    cost: tuple[int, ...] | None = None
    """Lower is better. None if preemption would not help."""
    awaits_victims: bool = False
    nominations: dict[str, str] = {}
    held_for: str = ""
    """The gang on whose held capacity the pod would fit."""
    uncounted: list[str] = []
    """The gangs that it would need counts of."""
    gangs: list[str] = []
    """Those of its victims."""
    victims: list[Victim] = []
    broken: list[str] = []
    priority: int = 0
    """The pod's."""


# Room for pods that do not exist yet: see `Placeholders`.


class Open(Message):
    """From now on, a `Reserve` of this shape is for placeholders. Answered by whether plugins follow them."""

    shape: Shape


class Close(Message):
    """Free this many of a shape's placeholders at most. Answered by whether that was the last of them."""

    name: str
    most: int


class WhyNoMore(Message):
    """Answered by the fit error of the next such pod, once every node has as many as fit."""

    shape: Shape
    rules: list[Rule] | None
    """With the whole cluster's counts. None leaves out the rules that need those."""
    limits: Limits


class Take(Message):
    """Give these pods the room of a shape's placeholders. It must be committed, like `Reserve`."""

    id: int
    name: str
    pods: list[Pod]
    hold_s: float
    replaces: bool
    """False only frees the room, for pods that must be placed together."""


class Taken(Message):
    takers: list[str]
    """The pods for which a placeholder was freed."""
    nodes: dict[str, str]
    """For those of them that fit there."""
    left: int


# What a gang's planner asks: see `Surveyor`. A leaf is given by its values of `keys`.


class Survey(Message):
    """Which leaves are there, and where are these nodes?"""

    keys: tuple[str, ...]
    nodes: list[str]
    known: list[int]
    """The digests of lists of leaves that the asker has already."""


class Surveyed(Message):
    digest: int
    leaves: list[Values] | None
    """None if their digest is known."""
    nodes: dict[str, tuple[Values, bool]]
    """Each one's leaf, and whether it is cordoned."""


class Count(Message):
    """At most how many such pods fit in each leaf?"""

    example: Pod
    keys: tuple[str, ...]
    how: Counting
    is_alone: bool
    nominees: list[str]


class Room(Message):
    digest: int
    counts: bytes
    """A 64-bit number for each of the leaves that have that digest."""


class Total(Message):
    """How much of each resource is free?"""

    resources: list[str]
    empty: bool
    watch: str = ""
    """A name to give in `Partition.take_woken`, once anything has been freed."""


class Counted(Message):
    counts: list[int]


class Inspect(Message):
    """What has each node in these leaves room for?"""

    examples: list[Pod]
    keys: tuple[str, ...]
    leaves: list[Values]
    resources: list[str]
    pods: int
    nominees: list[str]


class Inspected(Message):
    hostnames: list[str]
    copies: list[list[int]]
    free: list[list[int]]


class Blame(Message):
    """Which plugins refuse this pod in these leaves, given the whole cluster's counts?"""

    example: Pod
    keys: tuple[str, ...]
    leaves: list[Values]
    rules: list[Rule]
    limits: Limits


class Blamed(Message):
    refusers: dict[str, int]


# Preemption among gangs: see `PreemptionPart`.


class Await(Message):
    """Are any of these nominees' victims still there? It is answered by `Explained`."""

    pods: list[Pod]


class CountGangs(Message):
    """What have these gangs on the partition's nodes?"""

    gangs: list[str]


class GangsCounted(Message):
    counts: dict[str, GangCount]


class SumPreemptible(Message):
    """How much of each resource could a gang of such pods free?"""

    examples: list[Pod]
    resources: list[str]
    within: Within
    gangs: dict[str, GangCount]


class Preemptible(Message):
    amounts: dict[str, int]
    uncounted: list[str]


class Tabulate(Message):
    """Which nodes could take such pods, and which pods would have to go?"""

    examples: list[Pod]
    keys: tuple[str, ...]
    peer_nodes: list[str]
    within: Within
    sample: Sample
    nominees: list[str]
    """The gang's own, whose nominations end."""
    limits: list[Limits] = []
    """By example. With them, the table heeds spreads and affinity by host."""


class Tabulated(Message):
    names: Names
    arrays: bytes


class Try(Message):
    """Would these pods fit on these nodes, without those victims and those whole gangs?"""

    members: list[tuple[Pod, str]]
    victims: dict[str, str]
    broken: list[str]
    priority: int
    """Every victim must be below it."""
    resources: list[str]
    examples: list[Pod] = []
    """Those whose rules to count meanwhile."""


class Tried(Message):
    fits: bool
    victims: list[Victim] = []
    frees: dict[str, int] = {}
    rules: list[tuple[list[Rule], bool]] = []
    """By example, as in `Offered`. A rule that goes by node has `counts` for the members' nodes."""


class Evict(Message):
    """Nominate these pods, and evict these. It is answered by `Explained`."""

    preemptor: Pod
    """The one that the victims' Events name."""
    members: list[tuple[Pod, str]]
    victims: list[Victim]


VictimRequest = Await | CountGangs | SumPreemptible | Tabulate | Try | Evict
VictimAnswer = GangsCounted | Preemptible | Tabulated | Tried
GangQuestion = Survey | Count | Total | Inspect | Blame
GangAnswer = Surveyed | Room | Counted | Inspected | Blamed
PlaceholderRequest = Open | Close | WhyNoMore | Take
Request = (
    VictimRequest | GangQuestion | PlaceholderRequest | Offer | Reserve | Commit | Release | Explain | Preempt
)
Answer = VictimAnswer | GangAnswer | Offered | Reserved | Explained | Taken | str | bool
"""Commit and Release are answered by whether the reservation still stood."""
