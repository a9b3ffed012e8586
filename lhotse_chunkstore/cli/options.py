"""Arguments and options that several commands share."""

import click

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
jobs = click.option("-j", "--jobs", type=click.IntRange(1), default=1, show_default=True, help="Local processes.")
overwrite = click.option("--overwrite", is_flag=True, help="Replace an output that is unrelated to the input.")
quiet = click.option("-q", "--quiet", is_flag=True, help="Show no progress bar.")
