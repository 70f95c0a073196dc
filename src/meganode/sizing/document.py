"""A plan in words and tables."""

import re
import shlex

from meganode.sizing.constants import Basis
from meganode.sizing.flags import MISSED_RENEWALS, Flags
from meganode.sizing.layout import (
    Block,
    Code,
    Heading,
    Line,
    Paragraph,
    Table,
    as_markdown,
    as_text,
    literal,
    unbroken,
)
from meganode.sizing.model import ROWS, SECTIONS, Row
from meganode.sizing.parent import FORMULAS
from meganode.sizing.plan import Ceiling, Cells, Design, Figure, Plan
from meganode.sizing.units import Unit, roughly, show

_STOCK, _OURS = "Stock Kubernetes", "meganode"
_MARKS = {Basis.GIVEN: "", Basis.PUBLISHED: "[P]", Basis.MEASURED: "[M]", Basis.ASSUMED: "[A]"}
_NEXT_LIMITS = 4
_HEADLINES = {
    "lease_writes": "Lease renewals",
    "watches": "Watches",
    "connections": "Connections",
    "gateways": "Gateways, of one core each",
    "gateway_memory": "Memory of each gateway",
    "api_servers": "API servers",
    "api_cores": "API server cores, in all",
    "api_memory": "Memory of each API server",
    "openai_memory": "The same, at OpenAI's rate",
    "manager_memory": "Controller manager memory",
    "store_memory": "Store memory",
    "store_cores": "Store cores",
    "scheduler_cores": "Scheduler cores",
    "cores": "Busy cores, in all",
    "join_time": "Time to register every node",
    "reconnect_time": "Time for all to reconnect",
    "endpoint_changes_max": "Most changes of endpoints",
}


def text(plan: Plan) -> str:
    """The conclusions come last, where a terminal leaves them on the screen."""
    return as_text([*_title(plan), *_constants(plan), *_working(plan), *_advice(plan), *_summary(plan)])


def markdown(plan: Plan) -> str:
    return as_markdown([*_title(plan), *_summary(plan), *_advice(plan), *_working(plan), *_constants(plan)])


def _title(plan: Plan) -> list[Block]:
    def constant(name: str) -> str:
        return unbroken(show(plan.constants[name].value, plan.constants[name].unit))

    return [
        Heading(f"A Kubernetes control plane for {_nodes(plan.nodes)}", 1),
        Paragraph(
            f"The cluster holds {_shown(plan.stock.figures['pods'])} pods, replaced at {constant('churn')}, "
            f"and each node renews its Lease every {constant('heartbeat')}. Control-plane machines have "
            f"{constant('machine_cores')} cores and {constant('machine_memory')}."
        ),
        Paragraph(
            "Stock Kubernetes is etcd, kube-apiserver and kube-scheduler. meganode is its store, scheduler "
            "and node controller, with gateways as the cluster's front door and the same kube-apiserver "
            "behind them. Both have real kubelets and the stock workload controllers. These are estimates "
            "for the steady state. In a formula, a constant is marked [P] if published, [M] if measured and "
            "[A] if assumed, which is only an estimate."
        ),
    ]


def _summary(plan: Plan) -> list[Block]:
    designs = plan.stock, plan.meganode
    lines = [
        Line([label, *(_headline(each.figures.get(name)) for each in designs)])
        for name, label in _HEADLINES.items()
    ]
    return [
        Heading("Summary"),
        Table(["", "Stock", _OURS], "<>>", lines),
        Paragraph(f"**{_STOCK}:** {_verdict(plan.stock)}"),
        Paragraph(f"**{_OURS}:** {_verdict(plan.meganode)}{_reconnection(plan)}"),
        Paragraph(
            "A figure with ~ rests on an assumed constant as well. Plan well below the stock node "
            "controller's ceiling, which is not sharp."
        ),
    ]


def _headline(figure: Figure | None) -> str:
    return ("~" if figure and Basis.ASSUMED in figure.basis else "") + _shown(figure)


def _verdict(design: Design) -> str:
    first, *others = design.limits
    if not first.exceeded:
        following = "; ".join(map(_where, others[:_NEXT_LIMITS]))
        return (
            f"this size is within every limit. The first bottleneck is {_where(first)}. "
            f"Then come {following}."
        )
    also = "; ".join(_where(each) for each in others if each.exceeded)
    return (
        f"the first bottleneck is {_where(first)}. This size needs {_shown(first.demand)}, and the limit is "
        f"{_shown(first.capacity)} ({', '.join(first.capacity.basis) or 'by design'}). {first.remedy} "
        + (f"Also exceeded: {also}." if also else f"No other is exceeded; the next is {_where(others[0])}.")
    )


def _reconnection(plan: Plan) -> str:
    grace_s = MISSED_RENEWALS * plan.constants["heartbeat"].value
    if plan.meganode.figures["reconnect_time"].value <= grace_s:
        return ""
    return (
        f" All nodes cannot reconnect within their grace period of {unbroken(show(grace_s, Unit.SECONDS))}, "
        "so restart gateways one at a time."
    )


def _where(limit: Ceiling) -> str:
    size = (
        "past a billion nodes" if limit.nodes_max is None else f"at about {_nodes(roughly(limit.nodes_max))}"
    )
    return f"{limit.label}, {size}"


def _advice(plan: Plan) -> list[Block]:
    designs = {_STOCK: plan.stock, _OURS: plan.meganode}
    blocks: list[Block] = []
    for name, design in designs.items():
        columns = ["Limit", "Needed", "Available", "Most nodes", ""]
        lines = [_limit(plan, limit) for limit in design.limits]
        blocks += [Heading(f"Limits: {name}"), Table(columns, "<>>><", lines, "Test")]
    for name, design in designs.items():
        blocks += [Heading(f"Flags: {name}"), _commands(design.flags)]
    blocks.append(Paragraph("Add your own hosts and certificates. Separate one store's members with `;`."))
    return [*blocks, *_cells(plan, plan.cells)] if plan.cells else blocks


def _limit(plan: Plan, limit: Ceiling) -> Line:
    most = "any" if limit.nodes_max is None else f"{roughly(limit.nodes_max):,}"
    cells = [limit.label, _shown(limit.demand), _shown(limit.capacity), most, "exceeded" * limit.exceeded]
    test = _marked(plan, f"{limit.demand.formula} <= {limit.capacity.formula}")
    return Line(cells, [f"`{test}`", *[limit.remedy] * limit.exceeded])


def _commands(flags: Flags) -> Code:
    lines = []
    for program, settings in flags.items():
        if settings[0].startswith("--"):
            words = [program, *(f"    {_quoted(flag)}" for flag in settings)]
            lines += [*(f"{word} \\" for word in words[:-1]), words[-1]]
        else:
            lines += [f"# In {program}:", *(f"#   {setting}" for setting in settings)]
    return Code(lines)


def _quoted(flag: str) -> str:
    name, has_value, value = flag.partition("=")
    return f"{name}={shlex.quote(value)}" if has_value else name


def _cells(plan: Plan, cells: Cells) -> list[Block]:
    pairs = (plan.stock, cells.stock), (plan.meganode, cells.meganode)
    lost = [f"{plan.nodes:,}", f"{cells.nodes_lost_to_one_failure:,}"]
    lines = [Line(["Nodes lost to one failure", *lost, *lost], [f"`ceil(nodes / {cells.count})`"])]
    for name, total in cells.stock.totals.items():
        values = [
            _shown(each) for whole, split in pairs for each in (whole.figures[name], split.totals[name])
        ]
        lines.append(Line([ROWS[name].label, *values], [f"`{total.formula}`, of one cell"]))
    fits = ["no" if design.bottleneck.exceeded else "yes" for pair in pairs for design in pair]
    lines.append(Line(["Within every limit", *fits]))
    columns = ["", *(f"{side}, {count:,}" for side in ("Stock", _OURS) for count in (1, cells.count))]
    needed = [
        f"{name} needs {-(-plan.nodes // most):,}"
        for name, design in ((_STOCK, plan.stock), (_OURS, plan.meganode))
        if (most := design.bottleneck.nodes_max)
    ]
    return [
        Heading(f"One cluster, or {cells.count:,} of {_nodes(cells.nodes_per_cell)}"),
        Table(columns, "<>>>>", lines, "Formula"),
        Paragraph(
            "Nodes are lost to scheduling and repair when their control plane fails; their pods keep "
            "running. No affinity or Service spans cells, and a gang does only under a parent. "
            + (f"To keep each within every limit, {' and '.join(needed)}. " if needed else "")
            + f"For one cell's flags, plan with `--nodes {cells.nodes_per_cell}`."
        ),
        *_each_cell(cells),
        *_parent(plan, cells),
    ]


def _each_cell(cells: Cells) -> list[Block]:
    lines = [
        Line([label, *(_headline(each.figures.get(name)) for each in (cells.stock, cells.meganode))])
        for name, label in _HEADLINES.items()
    ]
    return [
        Heading(f"Each cell of {_nodes(cells.nodes_per_cell)}"),
        Table(["", "Stock", _OURS], "<>>", lines),
    ]


def _parent(plan: Plan, cells: Cells) -> list[Block]:
    lines = [
        Line([FORMULAS[name].label, _headline(figure)], [f"`{name} = {_marked(plan, figure.formula)}`"])
        for name, figure in cells.parent.items()
    ]
    return [
        Heading("The parent, and losing a cell"),
        Table(["", _OURS], "<>", lines, "Formula"),
        Paragraph(
            "The parent holds no nodes, so its size follows its cells and workloads. Times are for cells in "
            "direct mode, with pods that start at once: kube-apiserver and real kubelets add their own."
        ),
    ]


def _working(plan: Plan) -> list[Block]:
    blocks: list[Block] = []
    for title, rows in SECTIONS.items():
        lines = [_row(plan, row) for row in rows]
        blocks += [Heading(title), Table(["", "Stock", _OURS], "<>>", lines, "Formula")]
    return blocks


def _row(plan: Plan, row: Row) -> Line:
    stock, ours = plan.stock.figures.get(row.name), plan.meganode.figures.get(row.name)
    sides = {figure.formula: side for side, figure in (("stock: ", stock), (f"{_OURS}: ", ours)) if figure}
    notes = [f"{side * (len(sides) > 1)}`{row.name} = {_marked(plan, each)}`" for each, side in sides.items()]
    return Line([row.label, _shown(stock), _shown(ours)], notes)


def _marked(plan: Plan, formula: str) -> str:
    def mark(word: re.Match[str]) -> str:
        constant = plan.constants.get(word[0])
        return word[0] + (_MARKS[constant.basis] if constant else "")

    return re.sub(r"\w+", mark, formula)


def _constants(plan: Plan) -> list[Block]:
    lines = [
        Line([f"`{name}`", show(each.value, each.unit), each.basis, literal(each.source)])
        for name, each in plan.constants.items()
    ]
    return [
        Heading("Constants"),
        Paragraph(
            "`--set NAME=VALUE` changes any of them, and `--calibrate` measures them on your machines."
        ),
        Table(["Name", "Value", "Basis", "Source"], "<><<", lines),
    ]


def _shown(figure: Figure | None) -> str:
    return unbroken(show(figure.value, figure.unit)) if figure else "-"


def _nodes(count: int) -> str:
    return f"{count:,} node{'s' * (count != 1)}"
