"""`meganode cells`."""

import typer

from meganode.cli.cells import add, serve
from meganode.cli.controller import ControllerCommand

app = typer.Typer(help="Run many clusters as one.", rich_markup_mode=None)
app.command(cls=ControllerCommand)(serve.serve)
app.command()(add.add)
