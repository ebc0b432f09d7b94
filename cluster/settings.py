"""A server's settings. Each is a flag, an AFFIX_* variable and a Serve application argument."""
# ruff: noqa: RUF009

import argparse
import difflib
import ipaddress
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

from affix.cluster import option_types as types
from affix.cluster.config_file import read_config
from affix.engine.models.spec import DEFAULT_MODEL
from affix.policies.sizes import format_size, parse_size

_T = TypeVar("_T")


def _option(
    default: _T, read: Callable[[str], object], metavar: str, help: str, secret: bool = False
) -> _T:
    metadata = {"read": read, "metavar": metavar, "help": help}
    return field(default=default, repr=not secret, metadata=metadata)


def _switch(help: str) -> bool:
    return _option(False, types.switch, "", help)


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str = _option(
        DEFAULT_MODEL,
        types.model_source,
        "MODEL",
        "a hub name, a folder, a GGUF file, or a hub NAME:QUANT",
    )
    revision: str | None = _option(None, str, "REV", "the hub branch, tag or commit")
    served_model_name: str | None = _option(
        None, str, "NAME", "the model's name in the API (default: MODEL)"
    )
    device: str = _option(
        "auto", types.one_of("auto", "cpu", "cuda"), "DEVICE", "auto, cpu or cuda"
    )
    dtype: str = _option(
        "auto",
        types.one_of("auto", "float32", "bfloat16", "float16"),
        "DTYPE",
        "auto, float32, bfloat16 or float16",
    )
    quantization: str | None = _option(
        None, types.one_of("int8", "int4"), "TYPE", "round the weights to int8 or int4 as they load"
    )
    kv_dtype: str = _option(
        "auto", types.one_of("auto", "int8"), "DTYPE", "int8, or auto for the model's dtype"
    )
    speculative_tokens: int | None = _option(
        None,
        types.integer(0, 64),
        "N",
        "the most tokens to guess ahead by copying; 0 is off (default: 8 on a CPU, 0 on a GPU)",
    )
    max_model_len: int | None = _option(
        None, types.integer(2), "N", "the longest context, in tokens (default: the model's)"
    )
    generation_config: str = _option(
        "auto",
        types.one_of("auto", "none"),
        "WHICH",
        "auto samples as the model's publisher does where a request doesn't say; or none",
    )
    chat_template: Path | None = _option(
        None, types.path, "FILE", "a Jinja template to use in place of the model's"
    )
    reasoning_parser: str | None = _option(
        None,
        types.one_of("auto", "qwen3", "deepseek_r1", "mistral"),
        "NAME",
        "return reasoning apart on the chat route: auto, qwen3, deepseek_r1 or mistral",
    )
    reasoning_effort: str | None = _option(
        None,
        types.one_of("none", "minimal", "low", "medium", "high"),
        "EFFORT",
        "for requests that give none; none turns thinking off (default: the template's)",
    )
    anchor_ratio: float | None = _option(
        None,
        types.number(0, 1),
        "R",
        "for requests that give none (default: 0 for causal models, 0.2 for diffusion models)",
    )
    discover: bool = _switch("turn recurring text into spans, which may change results")
    discovery_ttl: float = _option(
        600.0, types.number(1), "SECONDS", "how long a discovered span lasts without use"
    )

    host: str = _option("127.0.0.1", str, "HOST", "the address to listen on")
    port: int = _option(8000, types.integer(0, 65535), "PORT", "0 picks a free port")
    api_key: str | None = _option(None, str, "KEY", "require this bearer token", secret=True)
    keys_file: Path | None = _option(None, types.path, "FILE", "maps keys to tenants and roles")
    allow_no_key: bool = _switch("listen beyond loopback with no key")
    allowed_hosts: tuple[str, ...] = _option(
        (), types.names, "A,B", "more host names that a server without a key answers to"
    )
    allowed_origins: tuple[str, ...] = _option(
        (), types.names, "A,B", "web origins that may call the API"
    )
    max_body_size: int = _option(parse_size("16MiB"), parse_size, "SIZE", "the largest request")

    state_dir: Path | None = _option(
        None, types.path, "DIR", "holds the registry and disk tier (default: ~/.local/state/affix)"
    )
    redis_url: str | None = _option(
        None, str, "URL", "keep the registry in Redis rather than SQLite", secret=True
    )
    device_cache: int | None = _option(
        None, parse_size, "SIZE", "KV on each device (default: sized to free memory)"
    )
    host_cache: int = _option(
        parse_size("2GiB"), parse_size, "SIZE", "KV in each node's RAM; 0 turns the tier off"
    )
    disk_cache: int = _option(
        parse_size("8GiB"), parse_size, "SIZE", "KV on each node's disk; 0 turns the tier off"
    )
    kv_ttl: float = _option(
        86400.0, types.number(1), "SECONDS", "how long unused KV of undeclared text is kept"
    )
    response_store: int = _option(
        parse_size("64MiB"), parse_size, "SIZE", "each tenant's kept responses; 0 keeps none"
    )
    response_ttl: float = _option(86400.0, types.number(1), "SECONDS", "how long one is kept")
    eviction: str | None = _option(
        None, str, "NAME", "the tiers' eviction policy, as NAME or module:Class, then :key=value"
    )

    ingresses: int = _option(1, types.integer(1), "N", "processes that serve HTTP and route")
    ingress_resource: str | None = _option(
        None, str, "NAME", "run a Serve application's ingresses one a node, where Ray has this"
    )
    replicas: int = _option(1, types.integer(1), "N", "decoder replicas; the fewest if autoscaling")
    tensor_parallel_size: int = _option(
        1, types.integer(1), "N", "the ranks that divide each replica's model, each on a device"
    )
    max_replicas: int | None = _option(None, types.integer(1), "N", "autoscale up to this many")
    target_requests: float = _option(
        16.0, types.number(0.1), "N", "the requests per replica that autoscaling aims for"
    )
    scale_up_delay: float = _option(
        15.0, types.number(0), "SECONDS", "how long load must stay high to add a replica"
    )
    scale_down_delay: float = _option(
        300.0, types.number(0), "SECONDS", "how long load must stay low to remove one"
    )
    threads: int | None = _option(
        None, types.integer(1), "N", "CPU threads per rank (default: a share of the cores)"
    )
    routing: str | None = _option(
        None, str, "NAME", "the routing policy, by name or as module:Class"
    )
    max_queue: int = _option(
        256, types.integer(1), "N", "unfinished requests per replica, beyond which callers get 429"
    )
    replica_wait: float = _option(
        60.0, types.number(0), "SECONDS", "how long a request waits for a replica when none is left"
    )
    drain_timeout: float = _option(
        30.0, types.number(0), "SECONDS", "how long running requests get when a server stops"
    )
    ray_address: str | None = _option(
        None, str, "ADDR", "join this Ray cluster rather than start a private one"
    )
    link_tls: Path | None = _option(
        None, types.path, "DIR", "encrypt the link to replicas, with tls.crt, tls.key and ca.crt"
    )
    name: str = _option(
        "affix", types.identifier, "NAME", "tells applications on one Ray cluster apart"
    )
    record_trace: Path | None = _option(
        None, types.path, "FILE", "record ids, sizes and times for `affix simulate`; no text"
    )
    otlp_endpoint: str | None = _option(
        None, types.web_address, "URL", "send OpenTelemetry traces here, over HTTP", secret=True
    )
    log_level: str = _option(
        "info", types.one_of("debug", "info", "warning", "error"), "LEVEL", "debug to error"
    )
    log_format: str = _option(
        "text", types.one_of("text", "json"), "FORMAT", "text, or json for an object a line"
    )
    config: Path | None = _option(
        None, types.path, "FILE", "YAML or JSON, with the settings that nothing else gives"
    )

    def __post_init__(self) -> None:
        if self.max_replicas is not None and self.max_replicas < self.replicas:
            raise ValueError(
                f"--max-replicas ({self.max_replicas}) is below --replicas ({self.replicas})"
            )
        if self.record_trace and self.ingresses > 1:
            raise ValueError("--record-trace needs every request, so --ingresses must be 1")

    @classmethod
    def load(
        cls, given: Mapping[str, object], environ: Mapping[str, str] = os.environ
    ) -> "Settings":
        """Takes each setting from `given`, else its variable, else the file, else its default."""
        options = {option.name: option for option in fields(cls)}
        given = {name.replace("-", "_"): value for name, value in given.items()}
        for name in given.keys() - options.keys():
            raise ValueError(_no_such_setting(name, options))
        values = {}
        for name, option in options.items():
            if given.get(name) is not None:
                values[name] = _read(option, given[name], _flag(name))
            elif environ.get(_variable(name), "").strip():
                values[name] = _read(option, environ[_variable(name)], _variable(name))
        if "config" in values:
            values = _read_file(values["config"], options) | values
        return cls(**values)

    @classmethod
    def from_arguments(cls, args: argparse.Namespace) -> "Settings":
        return cls.load({option.name: getattr(args, option.name, None) for option in fields(cls)})

    @property
    def state_folder(self) -> Path:
        home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
        return self.state_dir or Path(home) / self.name

    @property
    def model_tag(self) -> str:
        """Equal where an ingress and a replica can work together."""
        number_types = self.dtype, self.quantization, self.kv_dtype
        return repr((self.model, self.revision, *number_types, self.max_model_len))

    @property
    def most_replicas(self) -> int:
        return self.max_replicas or self.replicas

    @property
    def most_ranks(self) -> int:
        return self.most_replicas * self.tensor_parallel_size

    def check_exposure(self, host: str) -> None:
        """Refuses to be open to the network by accident."""
        if not (is_loopback(host) or self.api_key or self.keys_file or self.allow_no_key):
            raise ValueError(
                f"listening on {host} would let anyone who reaches it use this server: "
                "set --api-key or --keys-file, or pass --allow-no-key"
            )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Each option is also a variable: --host-cache is AFFIX_HOST_CACHE."
    for option in fields(Settings):
        metavar, help = option.metadata["metavar"], _help(option)
        if option.name == "model":
            parser.add_argument("model", nargs="?", metavar=metavar, help=help)
        elif option.metadata["read"] is types.switch:
            parser.add_argument(_flag(option.name), action="store_const", const=True, help=help)
        else:
            parser.add_argument(_flag(option.name), metavar=metavar, help=help)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _flag(name: str) -> str:
    return "MODEL" if name == "model" else "--" + name.replace("_", "-")


def _variable(name: str) -> str:
    return "AFFIX_" + name.upper()


def _read(option: Field[Any], value: object, source: str) -> Any:
    # YAML gives numbers, booleans and lists. Secrets made with `echo` end in a newline.
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value).strip()
    try:
        if not text and option.metadata["read"] is not types.names:
            raise ValueError("it is empty")
        return option.metadata["read"](text)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


def _read_file(path: Path, options: Mapping[str, Field[Any]]) -> dict[str, Any]:
    values = {}
    for name, (value, place) in read_config(path).items():
        if name not in options:
            raise ValueError(f"{place}: {_no_such_setting(name, options)}")
        if name == "config":
            raise ValueError(f"{place}: one file of settings can't name another")
        if value is not None:
            values[name] = _read(options[name], value, f"{place}: {name}")
    return values


def _no_such_setting(name: str, known: Iterable[str]) -> str:
    near = difflib.get_close_matches(name, list(known), 1)
    return f"there is no setting {name!r}" + (f"; did you mean {near[0]!r}?" if near else "")


def _help(option: Field[Any]) -> str:
    help = str(option.metadata["help"])
    default: Any = option.default
    if not default:
        return help
    if option.metadata["read"] is parse_size:
        default = format_size(default)
    return f"{help} (default: {f'{default:g}' if isinstance(default, float) else default})"
