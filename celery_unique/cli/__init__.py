import click


@click.group()
def unique() -> None:
    """Inspect and release unique locks."""
