"""The checker's hold on one answer's process: its messages, its output and its deadline."""

import math
import os
import socket
from os import read  # these three by name, as a task's tests may patch their modules
from select import select
from time import monotonic

from shunt.envs.sandbox.limits import KEPT_OUTPUT_BYTES, VALUE_BYTES
from shunt.envs.sandbox.wire import START, STATUS, STOP, framed, receive_message


class Process:
    """Has its process forked at once, so that the fork can overlap with other work."""

    def __init__(self, forker: socket.socket) -> None:
        self._forker = forker
        self._hung_up = False
        self._deadline = math.inf
        self._head, self._tail = bytearray(), bytearray()
        self._channel, theirs = socket.socketpair()
        self._stdout, their_stdout = os.pipe()
        socket.send_fds(forker, [START], [theirs.fileno(), their_stdout])
        theirs.close()
        os.close(their_stdout)
        self._outputs = [self._stdout]  # until its end

    def begin(self, seconds: float) -> None:
        """Starts the wall clock. A process that did not come up is our failure, and raises here."""
        self._deadline = monotonic() + seconds
        self._channel.settimeout(seconds)
        receive_message(self._receive)

    def exchange(self, data: bytes) -> bytes:
        """Sends a message, and returns the next that comes."""
        try:
            self._channel.sendall(framed(data))
            return receive_message(self._receive, VALUE_BYTES)
        except ConnectionError:
            self._hung_up = True
            raise

    def close(self) -> tuple[int | None, str]:
        """Ends the answer's processes. Returns the exit status, if they ended first, and the output."""
        # One that has hung up is exiting, and its own status is wanted.
        if not (self._hung_up and self._wait_for(self._forker)):
            self._forker.sendall(STOP)
        report = self._forker.recv(STATUS.size)
        if not report:
            raise EOFError
        while select(self._outputs, [], [], 0)[0]:
            self._read_output()
        self._channel.close()
        os.close(self._stdout)
        status = STATUS.unpack(report)[0] if self._hung_up else None
        return status, (self._head + self._tail).decode(errors="replace")

    def _receive(self, size: int) -> bytes:
        if not self._wait_for(self._channel):
            raise TimeoutError
        data = read(self._channel.fileno(), size)
        self._hung_up = not data
        return data

    def _wait_for(self, sender: socket.socket) -> bool:
        """False at the deadline. Reads the answer's output meanwhile, or a full pipe would block it."""
        while (left := self._deadline - monotonic()) > 0:
            ready = select([sender.fileno(), *self._outputs], [], [], left)[0]
            if sender.fileno() in ready:
                return True
            if ready:
                self._read_output()
        return False

    def _read_output(self) -> None:
        chunk = read(self._stdout, 1 << 16)
        if not chunk:
            self._outputs.clear()
        elif len(self._head) < KEPT_OUTPUT_BYTES:
            self._head += chunk
        else:
            self._tail += chunk
            del self._tail[:-KEPT_OUTPUT_BYTES]
