"""The `gateway` command."""

from importlib import import_module

import click

from gateway.build import BUILD
from gateway.config.problems import ConfigError

# Each command's module, which is imported only when it runs. In the order that a new user needs.
_COMMANDS = {
    "demo": "demo",
    **dict.fromkeys(["init", "check", "schema"], "files"),
    "run": "serve",
    "key": "files",
    "explain": "explain",
    "simulate": "simulate",
    "top": "top",
    **dict.fromkeys(["usage", "reset"], "admin"),
    **dict.fromkeys(["ban", "unban", "bans", "override", "grant", "overrides"], "changes"),
    **dict.fromkeys(["client", "adjust"], "clients"),
    "forget": "forget",
    "audit": "audit",
    **dict.fromkeys(["backup", "restore"], "backup"),
    "reload": "admin",
}


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except ConfigError as error:
            click.echo(str(error), err=True)
            ctx.exit(2)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        module = _COMMANDS.get(cmd_name)
        return getattr(import_module(f"gateway.cli.{module}"), cmd_name) if module else None


main = _Group(
    "gateway",
    help="A rate-limiting reverse proxy. Try `gateway demo`.",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
click.version_option(package_name="gateway", message=f"%(prog)s, version %(version)s ({BUILD})")(
    main
)
