"""`meganode cells`."""

import typer

from meganode.cli.cells import add, operate, serve
from meganode.cli.controller import ControllerCommand

app = typer.Typer(help="Run many clusters as one.", rich_markup_mode=None)
app.command(cls=ControllerCommand)(serve.serve)
app.command()(add.add)
app.command()(operate.status)
app.command()(operate.cordon)
app.command()(operate.uncordon)
app.command()(operate.drain)
app.command()(operate.upgrade)
