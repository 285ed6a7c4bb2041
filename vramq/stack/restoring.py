"""Makes a backup this host's private queue.

The backup is loaded and caught up in a folder of its own, which then takes the place of Redis's.
"""

import contextlib
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from vramq.broker.errors import Error, InputError
from vramq.broker.host.home import Home, write_atomically
from vramq.broker.store import backups
from vramq.broker.text import count
from vramq.stack import daemons, redis_files, rollback
from vramq.stack.backup_file import Backup
from vramq.stack.lifecycle import Stack


def restore(stack: Stack, backup: Backup, say: Callable[[str], None]) -> None:
    home, manifest = stack.home, backup.manifest
    with stack.in_control() as saved:
        records = home.agent_records().values()
        if stack.pids() or any(home.has_agent(record.name) for record in records):
            raise Error("vramq runs here. Run `vramq down` first, which leaves the jobs running.")
        if any(record.jobs() and not record.serves(manifest.store_uuid) for record in records):
            raise Error("Jobs of another queue still run here. Wait, or run `vramq down --kill`.")
        draft = Home(home.path / "restoring")
        _discard(draft)
        try:
            last_id = _load(stack, draft, backup, say)
            kept = _swap(home, draft)
        finally:
            _discard(draft)
        if rollback.copied_at(home):
            rollback.bring_back_spool(home)
        rollback.start_counting(home)
        # A host that had joined the queue now holds it.
        for record in records:
            home.save_agent_record(replace(record, url=home.redis_url))
        if saved and saved.url:
            replace(saved, url=None, scheduler=True, flower=True).save(home)
        jobs = count(manifest.jobs, "job")
        say(f"Restored the queue, with {jobs}. New ids begin at {last_id + 1}.")
        say(rollback.WHAT_FOLLOWS)
        if kept:
            say(f"The queue that was here is kept in {kept}.")
        if backup.settings:
            write_atomically(path := home.folder("copies") / "settings.toml", backup.settings)
            say(f"The settings of the backup's host are in {path}. Take over those that you need.")


def _load(stack: Stack, draft: Home, backup: Backup, say: Callable[[str], None]) -> int:
    manifest = backup.manifest
    folder = draft.folder("redis")
    with contextlib.suppress(FileNotFoundError):
        shutil.copy(stack.home.path / "redis" / "program", folder)
    with backup.dump() as dump:
        redis_files.start_from_dump(folder, dump)
    try:
        with Stack(replace(stack.settings, home=draft.path), say).redis_alone(
            manifest.database
        ) as store:
            if store.connection.open() != manifest.store_uuid:
                raise InputError("It does not hold the queue that its manifest names.")
            last_id = rollback.skip_ids(stack.home, store.jobs.last_id(), manifest.made_at)
            backups.catch_up(store, last_id, manifest.made_at)
            return last_id
    except Error as error:
        raise Error(
            f"The backup does not load, so the queue is as it was. It needs a Redis that reads the "
            f"data of version {manifest.redis_version}. {str(error).partition(' (Its log')[0]}"
        ) from None


def _swap(home: Home, draft: Home) -> Path | None:
    """Returns the folder in which the earlier data is kept, if there was any."""
    kept = None
    if (home.path / "redis").exists():
        prefix = time.strftime("redis-%Y%m%d-%H%M%S-")
        kept = Path(tempfile.mkdtemp(dir=home.folder("copies"), prefix=prefix))
        (home.path / "redis").rename(kept)
    (draft.path / "redis").rename(home.path / "redis")
    return kept


def _discard(draft: Home) -> None:
    daemons.stop(draft, "redis")
    shutil.rmtree(draft.path, ignore_errors=True)
