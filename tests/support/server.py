"""`affix serve` on real Ray, as a child process. Starting one takes seconds: share it."""

import json
import time
from contextlib import contextmanager, suppress

import httpx
import psutil

from affix.bench.common.server_process import ServerProcess
from support.http_calls import span, text
from support.local_server import openai_client
from support.waiting import wait_for

SMALL = {
    "device": "cpu",
    "dtype": "float32",
    "threads": 1,
    "device_cache": "32MiB",
    "host_cache": "32MiB",
    "disk_cache": "32MiB",
}


class Server(ServerProcess):
    """`with Server(model, replicas=2) as server:`. Options are `affix serve`'s, over `SMALL`."""

    def __init__(self, model, **options):
        super().__init__(model, **SMALL | options)
        self._key = options.get("api_key")

    def __enter__(self):
        super().__enter__()
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)
        self.openai = openai_client(self.url, self._key)
        return self

    def __exit__(self, *error):
        self.http.close()
        self.openai.close()
        if error[0]:
            print(self.log[-6000:])
        super().__exit__(*error)

    def cluster(self):
        return self.http.get("/v1/cluster").raise_for_status().json()

    def replicas(self):
        return {replica["id"]: replica for replica in self.cluster()["replicas"]}

    def wait_for_replicas(self, count, without=()):
        def settled():
            time.sleep(0.2)
            replicas = self.replicas()
            return len(replicas) == count and not replicas.keys() & set(without) and replicas

        return wait_for(settled, 150)

    def wait_until_idle(self):
        def busy(replica):
            return replica["running"] or replica["waiting"] or replica["pages"]["in_use"]

        wait_for(lambda: not any(map(busy, self.replicas().values())))

    def complete(self, prompt, **fields):
        body = {"prompt": prompt, "temperature": 0, "max_tokens": 8, **fields}
        response = self.http.post("/v1/completions", json=body)
        assert response.status_code == 200, response.text
        return response.json()

    @contextmanager
    def stream(self, prompt, **fields):
        """Gives an iterator over the chunks."""
        body = {"prompt": prompt, "temperature": 0, "stream": True, **fields}
        with self.http.stream("POST", "/v1/completions", json=body) as response:
            assert response.status_code == 200, response.read()
            lines = response.iter_lines()
            yield (json.loads(line[6:]) for line in lines if line.startswith("data: {"))


def with_spans(*texts, question="Why?"):
    return [*map(span, texts), text(question)]


def text_of(chunks):
    return "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])


def titled(title, processes):
    """Those of the processes that Ray runs under this title."""
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if title in "".join(process.cmdline()[:1]):
                found.append(process)
    return found
