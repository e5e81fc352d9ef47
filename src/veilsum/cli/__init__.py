"""The command line. Results go to standard output; progress and messages go to standard error.

Command modules import the library lazily, so that `veilsum --help` is fast.
"""

import io
import sys
from typing import Annotated

import typer

import veilsum
from veilsum.cli import attest, deployment, ledger, manuscript, models, releases, studies, survey, synthesis
from veilsum.errors import BudgetExceeded, Error, PartyError
lazy from veilsum.cli.output import print_message

root_app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # Typer's tracebacks can print local variables, which may hold rows.
    rich_markup_mode=None,
    context_settings={"max_content_width": 120},
)
root_app.add_typer(releases.app)
root_app.add_typer(models.app)
root_app.add_typer(synthesis.app)
root_app.add_typer(studies.app)
root_app.add_typer(manuscript.app)
root_app.add_typer(deployment.app)
root_app.add_typer(ledger.app, name="ledger")
root_app.add_typer(attest.app, name="attest")
root_app.add_typer(survey.app, name="survey")


def main() -> None:
    """Run the command line, and convert veilsum's exceptions to a message and an exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        root_app(prog_name="veilsum")
    except Error as error:
        print_message(f"veilsum: {error}")
        sys.exit(_get_exit_status(error))


def _get_exit_status(error: Error) -> int:
    if isinstance(error, BudgetExceeded):
        return 3
    return 4 if isinstance(error, PartyError) else 2


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"veilsum {veilsum.__version__}")
        raise typer.Exit


@root_app.callback()
def _handle_root_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Private statistics and models, from one table or from organisations that may not pool their data.

    Exit status: 0 success; 1 failed audit; 2 invalid study, query or data; 3 budget exceeded; 4 another party failed
    or was refused.
    """
