"""The options that several commands share."""

import importlib

import click

from ..jobs.executors import USER_MODULES


def _import_all(context: click.Context, option: click.Parameter, modules: tuple[str, ...]) -> None:
    """Imports the modules that ``--import`` names, and notes them for the workers."""
    for module in modules:
        try:
            importlib.import_module(module)
        except (ImportError, TypeError, ValueError) as error:
            raise click.UsageError(
                f"Cannot import {module!r}: {error}. Give a module's name, on PYTHONPATH."
            ) from error
    USER_MODULES[:] = modules


as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
dry_run_of_a_copy = click.option(
    "--dry-run", is_flag=True, help="Write nothing; report counts, sizes and missing sources."
)
jobs = click.option("-j", "--jobs", type=click.IntRange(1), default=1, show_default=True, help="Local processes.")
modules = click.option(
    "--import",
    metavar="MODULE",
    multiple=True,
    callback=_import_all,
    expose_value=False,
    help="Import this first, to register a reader or an extractor.",
)
overwrite = click.option(
    "--overwrite", is_flag=True, help="Replace an output that this command did not write from this input."
)
quiet = click.option("-q", "--quiet", is_flag=True, help="Show no progress bar.")
scheduler = click.option(
    "--scheduler", metavar="ADDRESS", help="Run on this Dask cluster, which must see the same paths."
)
skip_errors = click.option("--skip-errors", is_flag=True, help="Leave out cuts that fail, list them, and exit with 1.")
