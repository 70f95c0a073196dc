"""For tests of a relayed connection that ends while every buffer on its way is full."""

import fcntl
import socket
import struct
import termios
from contextlib import suppress

_RECORD = bytes(1 << 14)


def fill(sender):
    """Sends until nothing more is taken, and says how much that was."""
    sent = 0
    sender.settimeout(0.3)
    with suppress(TimeoutError):
        while True:
            sent += sender.send(_RECORD)
    sender.settimeout(60)
    return sent


def fill_and_reset(sender):
    """Returns how many bytes are sure to have left. A TLS record that left in part is not among them."""
    sent = fill(sender)
    unacknowledged = struct.unpack("i", fcntl.ioctl(sender, termios.TIOCOUTQ, bytes(4)))[0]
    sender.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sender.close()
    return sent - unacknowledged - len(_RECORD)


def count_to_the_end(receiver, chatter=b""):
    received = 0
    with suppress(ConnectionError):
        while data := receiver.recv(1 << 16):
            received += len(data)
            if chatter:
                with suppress(OSError):
                    receiver.send(chatter)
    return received
