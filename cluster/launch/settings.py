"""A server's settings. Each is a flag, an AFFIX_* variable and a Serve application argument."""

import difflib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlencode

import yaml
from pydantic import (
    AfterValidator,
    AnyHttpUrl,
    BeforeValidator,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from affix.engine.models.spec import DEFAULT_MODEL
from affix.utils.option_types import is_loopback, names, path
from affix.utils.sizes import parse_size
from affix.utils.text import decode_text

Count = Annotated[int, Field(ge=1)]
Seconds = Annotated[float, Field(ge=0)]
Ttl = Annotated[float, Field(ge=1)]
Size = Annotated[int, BeforeValidator(parse_size)]
Names = Annotated[tuple[str, ...], BeforeValidator(names)]
File = Annotated[Path, BeforeValidator(path), "a file"]
Folder = Annotated[Path, BeforeValidator(path), "a folder"]


def _model_source(text: str) -> str:
    return str(path(text)) if text.startswith("~/") or os.path.exists(text) else text


def _modules(text: str) -> dict[str, str]:
    modules: dict[str, str] = {}
    for item in names(text):
        name, _, source = (part.strip() for part in item.partition("="))
        if not (name and source) or name in modules:
            raise ValueError(f"expected NAME=PATH with a name of its own, not {item!r}")
        modules[name] = _model_source(source)
    return modules


Modules = Annotated[dict[str, str], BeforeValidator(_modules)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="AFFIX_",
        env_ignore_empty=True,
        enable_decoding=False,
        allow_inf_nan=False,
        frozen=True,
        use_attribute_docstrings=True,
    )

    model: Annotated[str, AfterValidator(_model_source)] = DEFAULT_MODEL
    """a hub name, a folder, a GGUF file, or a hub NAME:QUANT"""
    revision: str | None = None
    """the hub branch, tag or commit"""
    served_model_name: str | None = None
    """the model's name in the API (default: MODEL)"""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto takes GPUs where there are any"""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """the type to compute in"""
    quantization: Literal["int8", "int4"] | None = None
    """round the weights as they load"""
    kv_dtype: Literal["auto", "int8", "int4"] = "auto"
    """auto is the model's dtype"""
    lora_modules: Modules | None = None
    """LoRA adapters for requests to name as their model; each a folder, or a hub NAME[@REVISION]"""
    max_loras: Count = 8
    """the adapters that a replica keeps in memory, unless requests are using more"""
    speculative_tokens: int | None = Field(None, ge=0, le=64)
    """the most tokens to guess ahead by copying; 0 is off (default: 8 on a CPU, 0 on a GPU)"""
    max_model_len: int | None = Field(None, ge=2)
    """the longest context, in tokens (default: the model's)"""
    generation_config: Literal["auto", "none"] = "auto"
    """auto samples as the model's publisher does where a request doesn't say"""
    chat_template: File | None = None
    """a Jinja template to use in place of the model's"""
    reasoning_parser: Literal["auto", "qwen3", "deepseek_r1", "mistral"] | None = None
    """return reasoning apart on the chat route"""
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high"] | None = None
    """for requests that give none; none turns thinking off (default: the template's)"""
    anchor_ratio: float | None = Field(None, ge=0, le=1)
    """for requests that give none (default: 0 for causal models, 0.2 for diffusion models)"""
    calibration: File | None = None
    """from `affix calibrate`; brings requests with spans closer to full attention"""
    discover: bool = False
    """reuse text that earlier requests computed, wherever it comes back; answers may change"""
    discovery_ttl: Ttl | None = None
    """how long that text can be reused after its last use (default: --kv-ttl)"""
    embedding_model: Annotated[str, AfterValidator(_model_source)] | None = None
    """also serve /v1/embeddings, with this sentence-transformers model"""
    rerank_model: Annotated[str, AfterValidator(_model_source)] | None = None
    """also serve /v1/rerank, with this cross-encoder"""

    host: str = "127.0.0.1"
    """the address to listen on"""
    port: int = Field(8000, ge=0, le=65535)
    """0 picks a free port"""
    api_key: str | None = Field(None, repr=False)
    """require this bearer token"""
    keys_file: File | None = None
    """maps keys to tenants and roles"""
    allow_no_key: bool = False
    """listen beyond loopback with no key"""
    allowed_hosts: Names = ()
    """more host names that a server without a key answers to"""
    allowed_origins: Names = ()
    """web origins that may call the API"""
    image_hosts: Names = ()
    """fetch images' URLs from these, as HOST or HOST:PORT (default: take only data URLs)"""
    max_body_size: Size = parse_size("16MiB")
    """the largest request"""

    state_dir: Folder | None = None
    """holds the registry and disk tier (default: ~/.local/state/affix)"""
    redis_url: str | None = Field(None, repr=False)
    """keep the registry in Redis rather than SQLite"""
    redis_ca: File | None = None
    """reach Redis over TLS, and trust the authority in this file"""
    device_cache: Size | None = None
    """KV on each device (default: sized to free memory)"""
    host_cache: Size = parse_size("2GiB")
    """KV in each node's RAM; 0 turns the tier off"""
    disk_cache: Size = parse_size("8GiB")
    """KV on each node's disk; 0 turns the tier off"""
    kv_ttl: Ttl = 86400
    """how long unused KV of undeclared text is kept"""
    response_store: Size = parse_size("64MiB")
    """each tenant's kept responses; 0 keeps none"""
    response_ttl: Ttl = 86400
    """how long one is kept"""
    eviction: str | None = None
    """the tiers' eviction policy, as NAME or module:Class, then :key=value"""

    ingresses: Count = 1
    """processes that serve HTTP and route"""
    ingress_resource: str | None = None
    """run a Serve application's ingresses one a node, where Ray has this"""
    replicas: Count = 1
    """decoder replicas; the fewest if autoscaling"""
    tensor_parallel_size: Count = 1
    """the ranks that divide each replica's model, each on a device"""
    max_replicas: Count | None = None
    """autoscale up to this many"""
    every_node: bool = False
    """give a Serve application a replica on each node with CPUs, however many nodes there are"""
    target_requests: float = Field(16, ge=0.1)
    """the requests per replica that autoscaling aims for"""
    scale_up_delay: Seconds = 15
    """how long load must stay high to add a replica"""
    scale_down_delay: Seconds = 300
    """how long load must stay low to remove one"""
    threads: Count | None = None
    """CPU threads per rank (default: a share of the cores)"""
    routing: str | None = None
    """the routing policy, by name or as module:Class"""
    max_queue: Count = 256
    """unfinished requests per replica, beyond which callers get 429"""
    replica_wait: Seconds = 60
    """how long a request waits for a replica when none is left"""
    drain_timeout: Seconds = 30
    """how long running requests get when a server stops"""
    ray_address: str | None = None
    """join this Ray cluster rather than start a private one"""
    link_tls: Folder | None = None
    """encrypt the link to replicas, with the tls.crt, tls.key and ca.crt here"""
    name: str = Field("affix", pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$")
    """tells applications on one Ray cluster apart"""
    record_trace: File | None = None
    """record ids, sizes and times for `affix simulate`; no text"""
    otlp_endpoint: AnyHttpUrl | None = Field(None, repr=False)
    """send OpenTelemetry traces here, over HTTP"""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """info has a line for each request"""
    log_format: Literal["text", "json"] = "text"
    """json writes an object a line"""
    config: File | None = None
    """YAML or JSON, with the settings that nothing else gives"""

    @field_validator("*", mode="before")
    @classmethod
    def _as_typed(cls, value: object, info: ValidationInfo) -> str | None:
        """YAML gives numbers, booleans and lists. Secrets made with `echo` end in a newline."""
        if value is None:
            return None
        field = cls.model_fields[str(info.field_name)]
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value).strip()
        if not text and field.default != ():
            raise ValueError("it is empty")
        return text.lower() if "Literal" in str(field.annotation) else text

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.most_replicas < self.replicas:
            raise ValueError(
                f"--max-replicas ({self.max_replicas}) is below --replicas ({self.replicas})"
            )
        if (self.served_model_name or self.model) in (self.lora_modules or ()):
            raise ValueError("--lora-modules: an adapter can't have the base model's name")
        if self.record_trace and self.several_ingresses:
            raise ValueError("--record-trace needs every request, so --ingresses must be 1")
        if self.every_node and max(self.most_replicas, self.ingresses) > 1:
            raise ValueError(
                "--every-node counts the nodes, so leave out --replicas, --max-replicas "
                "and --ingresses"
            )
        if self.redis_ca and not (self.redis_url or "").startswith(("redis:", "redis+", "rediss")):
            raise ValueError("--redis-ca needs a --redis-url that names a host")
        return self

    @classmethod
    def load(cls, given: Mapping[str, object], variables: bool = True) -> Self:
        """Takes each setting from `given`, else its variable, else the file, else its default."""
        values: dict[str, Any] = {_known(k): v for k, v in given.items() if v is not None}
        sources = {name: flag(name) for name in values}
        values["_env_prefix"] = None if variables else "="  # Which no variable's name can hold.
        try:
            settings = cls(**values)
            for name, value, place in _read_file(settings.config) if settings.config else ():
                if value is not None and name not in settings.model_fields_set:
                    values[name], sources[name] = value, f"{place}: {name}"
            return cls(**values)
        except ValidationError as errors:
            error = errors.errors()[0]
        cause = error.get("ctx", {}).get("error")
        if not error["loc"]:
            raise ValueError(cause)
        name = str(error["loc"][0])
        shown = f", not {error['input']!r}" if cls.model_fields[name].repr else ""
        reason = cause if isinstance(cause, ValueError) else error["msg"] + shown
        raise ValueError(f"{sources.get(name, f'AFFIX_{name.upper()}')}: {reason}")

    @property
    def state_folder(self) -> Path:
        home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
        return self.state_dir or Path(home) / self.name

    @property
    def registry_url(self) -> str | None:
        """`redis_url`, with TLS if an authority is given."""
        if not (self.redis_url and self.redis_ca):
            return self.redis_url
        url = re.sub(r"^rediss?", "rediss", self.redis_url)
        return f"{url}{'&' if '?' in url else '?'}{urlencode({'ssl_ca_certs': self.redis_ca})}"

    @property
    def several_ingresses(self) -> bool:
        return self.ingresses > 1 or bool(self.every_node and self.ingress_resource)

    @property
    def model_tag(self) -> str:
        """Equal where an ingress and a replica can work together."""
        number_types = self.dtype, self.quantization, self.kv_dtype
        return repr((self.model, self.revision, *number_types, self.max_model_len))

    @property
    def pooling_models(self) -> dict[str, str]:
        """By task, which also names each one's deployment."""
        given = {"embedding": self.embedding_model, "rerank": self.rerank_model}
        return {task: name for task, name in given.items() if name}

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


def flag(name: str) -> str:
    return "MODEL" if name == "model" else "--" + name.replace("_", "-")


def _known(label: str, place: str = "") -> str:
    if (name := label.lstrip("-").replace("-", "_")) in Settings.model_fields:
        return name
    near = difflib.get_close_matches(name, Settings.model_fields, 1)
    hint = f"; did you mean {near[0]!r}?" if near else ""
    raise ValueError(f"{place}there is no setting {name!r}{hint}")


def _read_file(file: Path) -> Iterator[tuple[str, list[str] | None, str]]:
    """Each name, value and place. Errors quote no value, since the file may hold secrets."""
    try:
        # Nodes, not values: a key such as 0123 stays as typed, and repeats are seen.
        root = yaml.compose(decode_text(file.read_bytes()), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(
            f"{file}, line {line}: not valid YAML or JSON; check quotes, and indent with spaces"
        ) from None
    except (UnicodeDecodeError, yaml.YAMLError):
        raise ValueError(f"{file} is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    if not isinstance(root, yaml.MappingNode | None):
        raise ValueError(f"{file}: expected lines of the form `NAME: VALUE`")
    seen = set()
    for key, value in root.value if root else ():
        place = f"{file}, line {key.start_mark.line + 1}"
        items = value.value if isinstance(value, yaml.SequenceNode) else [value]
        if not all(isinstance(node, yaml.ScalarNode) for node in (key, *items)):
            raise ValueError(f"{place}: expected one value or a list of them, with nothing nested")
        if (name := _known(key.value.strip(), f"{place}: ")) in seen:
            raise ValueError(f"{place}: {name} is given twice")
        if name == "config":
            raise ValueError(f"{place}: one file of settings can't name another")
        seen.add(name)
        is_null = value.tag.endswith(":null")
        yield name, None if is_null else [_text(item.value) for item in items], place


def _text(scalar: str) -> str:
    """JSON escapes an emoji as two surrogates, which PyYAML doesn't join."""
    return scalar.encode("utf-16", "surrogatepass").decode("utf-16", "replace").strip()
