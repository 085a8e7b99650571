"""The `gateway` command."""

import click

from gateway.cli import admin, backup, changes, explain, files, serve, simulate, top
from gateway.config.problems import ConfigError


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except ConfigError as error:
            click.echo(str(error), err=True)
            ctx.exit(2)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # in the order that a new user needs them


main = _Group(
    "gateway",
    help="A rate-limiting reverse proxy. Try `gateway demo`.",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    commands=[
        serve.demo,
        files.init,
        files.check,
        files.schema,
        serve.run,
        files.key,
        explain.explain,
        simulate.simulate,
        top.top,
        admin.usage,
        admin.reset,
        changes.ban,
        changes.unban,
        changes.bans,
        changes.override,
        changes.grant,
        changes.overrides,
        backup.backup,
        backup.restore,
        admin.reload,
    ],
)
click.version_option(package_name="gateway")(main)
