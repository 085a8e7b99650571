"""`gateway backup` and `gateway restore`."""

import asyncio
import io
import json
import os
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from typing import IO

import aiohttp
import click

from gateway.admin.backup import MAX_BACKUP
from gateway.admin.backup_file import BadBackup, Reader
from gateway.cli.admin_client import (
    AdminClient,
    Answer,
    Headers,
    admin_options,
    reason_option,
    reason_query,
)
from gateway.cli.progress import progress_bar


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@admin_options
def backup(admin: AdminClient, file: Path) -> None:
    """Save quotas, their history, bans, overrides and the audit trail to FILE."""
    try:
        _refuse_to_replace_another(file)
        # FILE is replaced only by a backup that is whole.
        with tempfile.TemporaryDirectory(dir=file.parent, prefix=".backup-") as folder:
            with open(Path(folder, "new"), "w+b", opener=_private) as new:
                counts = asyncio.run(_download(admin, new))
                os.fsync(new.fileno())
            Path(folder, "new").replace(file)
    except OSError as error:
        raise click.ClickException(f"{file} cannot be written: {error.strerror}") from None
    answer = {"file": str(file), **counts}
    click.echo(
        json.dumps(answer, indent=2) if admin.as_json else f"Saved {_sum(answer)} to {file}."
    )


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _refuse_to_replace_another(file: Path) -> None:
    try:
        if file.exists() and (not file.is_file() or file.stat().st_size):
            if not file.is_file():
                raise BadBackup
            with file.open("rb") as old:
                Reader(old)
    except BadBackup:
        raise click.ClickException(f"{file} exists and is not a backup; name another") from None


async def _download(admin: AdminClient, file: IO[bytes]) -> Counter[str]:
    counts = Counter(quotas=0, changes=0, audit=0)
    async with admin.open("GET", "/api/backup") as response:
        with progress_bar("Backing up"):
            try:
                async for chunk in response.content.iter_any():
                    file.write(chunk)
                for kind, items in Reader(file).pages():
                    counts[kind] += len(items)
            except (aiohttp.ClientError, BadBackup):
                problem = "the backup was cut short, so none was saved; see the gateway's log"
                raise click.ClickException(problem) from None
    return counts


@click.command()
@click.argument("file", type=click.File("rb"))
@reason_option
@admin_options
def restore(admin: AdminClient, file: IO[bytes], reason: str) -> None:
    """Add the backup in FILE to a running gateway's store."""
    # Read whole, since a retry sends it again. One byte too many is enough to be refused.
    upload = partial(_upload, admin, file.read(MAX_BACKUP + 1), reason)
    answer = asyncio.run(admin.change(upload))
    if admin.as_json:
        click.echo(json.dumps(answer, indent=2))
    else:
        lifted = answer["lifted"]
        but = f", except {lifted:,} that this store has since lifted or replaced" if lifted else ""
        click.echo(f"Restored {_sum(answer)}{but}.")


async def _upload(admin: AdminClient, backup: bytes, reason: str, headers: Headers) -> Answer:
    answer: Answer = {}
    path = "/api/restore" + reason_query(reason)
    with progress_bar("Restoring") as update:
        async with admin.open("POST", path, headers, data=io.BytesIO(backup)) as response:
            try:
                async for line in response.content:
                    if "done" in (answer := json.loads(line)):
                        update(completed=answer["done"], total=answer["total"])
            except aiohttp.ClientError:
                answer = {}
    if "restored" not in answer:
        raise click.ClickException("only a part was restored; run this again, which is safe")
    return answer


def _sum(answer: Answer) -> str:
    quotas, changes = answer["quotas"], answer["changes"]
    return (
        f"{quotas:,} quota period{'s' * (quotas != 1)}"
        f" and {changes:,} stored change{'s' * (changes != 1)}"
    )
