"""A real Redis on loopback, which a test may kill and start again."""

import socket
import subprocess

import redis

from support.programs import find_program
from support.waiting import wait_for

PASSWORD = "correct-horse"


class RedisServer:
    def __init__(self, folder):
        self._program = find_program("redis-server")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}/0"
        self._folder = folder
        self.process = None

    def start(self):
        options = {
            "bind": "127.0.0.1",
            "port": self.port,
            "dir": self._folder,
            "requirepass": PASSWORD,
            "appendonly": "yes",
            "appendfsync": "always",
        }
        arguments = [str(word) for name, value in options.items() for word in (f"--{name}", value)]
        self.process = subprocess.Popen([self._program, *arguments], stdout=subprocess.DEVNULL)
        wait_for(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def _answers(self):
        assert self.process.poll() is None, "redis-server exited"
        try:
            with redis.Redis.from_url(self.url) as client:
                return client.dbsize() >= 0
        except redis.ConnectionError:
            return False
