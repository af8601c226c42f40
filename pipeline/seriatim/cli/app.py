"""The tree of commands."""

from typing import Annotated

import typer

from seriatim import __version__
from seriatim.cli import analysis, assignment, valuation
from seriatim.cli.console import add_output_options

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"seriatim {__version__}")
        raise typer.Exit


_VERSION = typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)


@app.callback()
def seriatim(version: Annotated[bool, _VERSION] = False) -> None:
    """Work out stochastic reserves for life and annuity blocks, and assign claims to adjusters."""


app.command()(valuation.init)
for command in (valuation.value, valuation.check, valuation.verify, valuation.scenarios, valuation.bench):
    app.command()(command)
for question in (analysis.estimate, analysis.trace, analysis.walk, analysis.compare, analysis.report):
    app.command()(question)
demo = typer.Typer(invoke_without_command=True, callback=valuation.demo)
app.add_typer(demo, name="demo")
assignment.register(app, demo)
add_output_options(app)
