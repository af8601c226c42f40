"""The tree of commands."""

import typer

from seriatim.cli import assignment

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
demo = typer.Typer(invoke_without_command=True)
app.add_typer(demo, name="demo")
assignment.register(app, demo)
