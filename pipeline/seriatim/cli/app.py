"""The tree of commands."""

import typer

from seriatim.cli import analysis, assignment, bench, scenarios, valuation

app = typer.Typer(
    help="Stochastic reserves for life and annuity blocks, and claim assignment.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (valuation.value, valuation.check, valuation.verify, scenarios.scenarios, bench.bench):
    app.command()(command)
for question in (analysis.estimate, analysis.trace, analysis.walk, analysis.compare, analysis.report):
    app.command()(question)
demo = typer.Typer(invoke_without_command=True, callback=valuation.demo)
app.add_typer(demo, name="demo")
assignment.register(app, demo)
