"""A real Redis on loopback, which a test may kill and start again."""

import socket
import subprocess

import redis

from support.programs import find_program
from support.waiting import wait_for

PASSWORD = "correct-horse"
SENTINEL_PASSWORD = "battery-staple"


class RedisServer:
    def __init__(self, folder, **options):
        folder.mkdir(exist_ok=True)
        self._options = options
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
            "masterauth": PASSWORD,
            "repl-diskless-sync-delay": 0,
        } | self._options
        self._run([f"{name} {value}" for name, value in options.items()])

    def command(self, *words):
        with redis.Redis.from_url(self.url, decode_responses=True) as client:
            return client.execute_command(*words)

    def _run(self, lines, *flags):
        (path := self._folder / "redis.conf").write_text("\n".join(lines))
        self.process = subprocess.Popen([self._program, path, *flags], stdout=subprocess.DEVNULL)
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
            return self.command("PING")
        except redis.ConnectionError:
            return False


class SentinelServer(RedisServer):
    """Watches the Redis on `watched_port` as "main". It has a password of its own."""

    def __init__(self, folder, watched_port, **options):
        super().__init__(folder, **options)
        self._watched_port = watched_port
        self.url = f"redis://:{SENTINEL_PASSWORD}@127.0.0.1:{self.port}"

    def start(self):
        lines = [
            "bind 127.0.0.1",
            f"port {self.port}",
            f"dir {self._folder}",
            f"requirepass {SENTINEL_PASSWORD}",
            f"sentinel monitor main 127.0.0.1 {self._watched_port} 1",
            f"sentinel auth-pass main {PASSWORD}",
            "sentinel down-after-milliseconds main 2000",
            "sentinel failover-timeout main 5000",
        ]
        self._run([*lines, *(f"{k} {v}" for k, v in self._options.items())], "--sentinel")
