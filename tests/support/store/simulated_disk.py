"""A disk that can lose power, fill up or fail, at a chosen operation."""

import asyncio
import errno
import io
import os


class _Content:
    def __init__(self, data=b""):
        self.data = bytearray(data)
        self.synced = bytes(data)

    def after_power_loss(self, random):
        """Of what was not synced, any part may have been written, in any order."""
        if not self.data.startswith(self.synced):
            return random.choice([self.synced, bytes(self.data)])
        tail = bytearray(self.data[len(self.synced) :])
        tail = tail[: random.choice([0, len(tail), random.randint(0, len(tail))])]
        if tail and random.random() < 0.5:
            start = random.randrange(len(tail))
            end = random.randint(start, len(tail))
            tail[start:end] = bytes(end - start)
        return self.synced + tail


class SimulatedDisk:
    def __init__(self, random, files=None):
        self._random = random
        self._files = {name: _Content(data) for name, data in (files or {}).items()}
        self._synced_files = dict(self._files)
        self._unsynced_changes = []  # of names; each is atomic, and they reach the disk in any order
        self.before_operation = lambda _name: None
        self.gate = asyncio.Event()  # clear it to stall appends
        self.gate.set()

    def contents(self):
        return {name: bytes(content.data) for name, content in self._files.items()}

    def after_power_loss(self):
        files = dict(self._synced_files)
        for change in self._unsynced_changes:
            if self._random.random() < 0.5:
                files.update(change)
        survivors = {name: file.after_power_loss(self._random) for name, file in files.items() if file}
        return SimulatedDisk(self._random, survivors)

    def fail(self, operation, code=errno.ENOSPC):
        """From now on this operation fails."""

        def hook(name):
            if name == operation:
                raise OSError(code, os.strerror(code))

        self.before_operation = hook

    def _change(self, operation, change):
        self.before_operation(operation)
        self._unsynced_changes.append(change)
        self._files = {name: file for name, file in (self._files | change).items() if file}

    async def delay(self):
        for _ in range(self._random.randrange(3)):
            await asyncio.sleep(0)

    # The store's Disk

    def describe(self, name):
        return f"data/{name}"

    def names(self):
        return sorted(self._files)

    def read(self, name):
        if name not in self._files:
            raise FileNotFoundError(name)
        return io.BytesIO(self._files[name].data)

    def open(self, name):
        if name not in self._files:
            self._change("create", {name: _Content()})
        return _File(self, self._files[name])

    def rename(self, name, new_name):
        self._change("rename", {name: None, new_name: self._files[name]})

    def remove(self, name):
        self._change("remove", {name: None})

    def sync_names(self):
        self.before_operation("sync_names")
        self._synced_files, self._unsynced_changes = dict(self._files), []

    async def off_loop(self, work, *arguments):
        await self.delay()
        result = work(*arguments)
        await self.delay()
        return result


class _File:
    def __init__(self, disk, content):
        self._disk = disk
        self._content = content

    async def append(self, *parts, sync):
        await self._disk.gate.wait()
        await self._disk.delay()
        self.write(b"".join(parts))
        await self._disk.delay()
        if sync:
            self.sync()

    def write(self, data):
        self._disk.before_operation("write")
        self._content.data += data

    def sync(self):
        self._disk.before_operation("sync")
        self._content.synced = bytes(self._content.data)

    def truncate(self, size):
        self._disk.before_operation("truncate")
        del self._content.data[size:]

    def evict(self):
        pass

    def close(self):
        pass
