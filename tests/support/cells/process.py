"""A program in the rig, which can be paused or killed, and the network between it and a server."""

import asyncio
import enum

from meganode.runtime.clock import Clock


class _Timer:
    def __init__(self, callback, arguments):
        self._callback, self._arguments = callback, arguments

    def fire(self):
        if self._callback:
            self._callback(*self._arguments)

    def cancel(self):
        self._callback = None


class Process(Clock):
    """It is also the program's clock. Timers, replies and watch events all reach it through `deliver`."""

    def __init__(self, name, clock):
        self.name, self._clock = name, clock
        self.alive, self.task = True, None
        self.requests = 0
        self._held = None
        self._traps = {}

    def start(self, coroutine):
        self.task = asyncio.create_task(coroutine, name=self.name)
        self.task.add_done_callback(lambda _: setattr(self, "alive", False))
        return self

    def monotonic(self):
        return self._clock.monotonic()

    def time(self):
        return self._clock.time()

    def call_later(self, delay_s, callback, *arguments):
        timer = _Timer(callback, arguments)
        self._clock.call_later(delay_s, self.deliver, timer.fire)
        return timer

    def deliver(self, callback, *arguments):
        if self._held is not None:
            self._held.append((callback, arguments))
        elif self.alive:
            callback(*arguments)

    def send(self, callback):
        """Lets a request leave. That of a paused process leaves when it resumes, however stale by then."""
        self.requests += 1
        for action in self._traps.pop(self.requests, ()):
            action()
        self.deliver(callback)

    def before_request(self, count, action):
        """Calls `action`, such as `kill` or `pause`, just before the `count`th request from now leaves."""
        self._traps.setdefault(self.requests + count, []).append(action)

    @property
    def is_paused(self):
        return self._held is not None

    def pause(self):
        """As SIGSTOP."""
        self._held = self._held or []

    def resume(self):
        held, self._held = self._held or [], None
        for callback, arguments in held:
            self.deliver(callback, *arguments)

    def kill(self):
        """As SIGKILL. The requests that have left still land, and nothing that it does on its way out has."""
        self.alive, self._held = False, None
        if not self.task.done():
            self.task.cancel()
            asyncio.get_running_loop().call_soon(self.kill)


class State(enum.Enum):
    UP = "up"
    FROZEN = "frozen"  # Calls hang, and land when it heals. Watches are silent.
    CUT = "cut off"  # Calls fail unsent. Watches are silent, and list again when it heals.
    LOSSY = "losing replies"  # Calls land, and then fail.


class Link:
    """The way to one server. With `delay_s` set, requests overtake each other and watches lag."""

    def __init__(self, clock):
        self.state = State.UP
        self.delay_s = lambda: 0
        self._clock = clock
        self._waiting = []

    def freeze(self):
        self.state = State.FROZEN

    def cut(self):
        self.state = State.CUT

    def lose_replies(self):
        self.state = State.LOSSY

    def heal(self):
        self.state = State.UP
        waiting, self._waiting = self._waiting, []
        for callback in waiting:
            self.carry(callback)

    def when_healed(self, callback):
        self._waiting.append(callback)

    def carry(self, callback):
        """Calls it at the other end, after the delay, and not while the link is frozen."""
        if delay_s := self.delay_s():
            self._clock.call_later(delay_s, self._arrive, callback)
        else:
            asyncio.get_running_loop().call_soon(self._arrive, callback)

    def _arrive(self, callback):
        if self.state is State.FROZEN:
            self.when_healed(callback)
        else:
            callback()
