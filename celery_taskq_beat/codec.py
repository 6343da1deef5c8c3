"""Turns calls into the bytes that the store keeps, and back.

Rows outlive releases, so this format may gain versions and mark kinds, but never lose one.

    plain    b"1 " + content type + b"\\n" + body
    sealed   b"F " + the Fernet token of a plain value

The body is `[args, kwargs, options, canvas, marks]`, written by the task's Celery serializer. A
mark is `[kind, *path]`. It says that the value at that path of the body stands for one that the
serializer would lose or refuse, such as a tuple or a `Queue`. Inner marks come first.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from celery import Celery
from kombu import Exchange, Queue, binding, serialization
from kombu.common import Broadcast
from kombu.utils import json as kombu_json

from celery_taskq_beat.errors import (
    ConfigurationError,
    InvalidInput,
    UnreadablePayload,
    nearest,
    quoted,
)
from celery_taskq_beat.model import Call
from celery_taskq_beat.settings import Settings

if TYPE_CHECKING:
    from cryptography.fernet import Fernet

_PLAIN = b"1 "
_SEALED = b"F "
_JSON = "application/json"
_PICKLE = "application/x-python-serialize"
_SCALARS = frozenset({str, int, float, bool, type(None)})
# These options travel inside the message, so they may hold only what its serializer takes.
_CARRIED = frozenset({"link", "link_error", "chain", "chord", "headers"})
_RESTORE: dict[str, Callable[[Any], Any]] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "datetime": datetime.fromisoformat,
    "timedelta": lambda seconds: timedelta(seconds=seconds),
    "exchange": lambda fields: Exchange(**fields),
    "binding": lambda fields: binding(**fields),
    "queue": lambda fields: Queue(**fields),
    "broadcast": lambda fields: Broadcast(**fields),
}
_ENTITIES = {Broadcast: "broadcast", Queue: "queue", Exchange: "exchange", binding: "binding"}
_read_json = json.JSONDecoder(object_hook=kombu_json.object_hook).raw_decode

_Path = tuple[str | int, ...]


class Codec:
    """Thread-safe. Dicts keep their order, as tasks can see it; only options are sorted."""

    def __init__(self, app: Celery, settings: Settings) -> None:
        self._app = app
        self._limit = settings.max_payload_size
        keys = settings.encryption_keys
        self._ciphers = [_cipher(number, key) for number, key in enumerate(keys, 1)]
        self.key_id = hashlib.sha256(f"key id {keys[0]}".encode()).hexdigest()[:16] if keys else ""

    def encode(self, call: Call) -> bytes:
        return self.seal(self.serialize(call))

    def serialize(self, call: Call) -> bytes:
        """The plain form, which is the same in every process."""
        serializer = self._serializer_of(call)
        try:
            document = _Flattener(self._app, serializer).document(call)
        except RecursionError:
            raise InvalidInput(
                f"The arguments of {quoted(call.actor)} contain themselves, or are nested too "
                "deeply. Pass flat data."
            ) from None
        try:
            content_type, body = _write(document, serializer)
        except Exception:
            raise _unserialisable(call.actor, document, serializer) from None
        if len(body) > self._limit:
            raise InvalidInput(
                f"The arguments of {quoted(call.actor)} take {len(body):,} bytes, and the limit is "
                f"{self._limit:,}. Pass an id in place of the data, or raise "
                "taskq_max_payload_size."
            )
        return b"%b%b\n%b" % (_PLAIN, content_type.encode(), body)

    def seal(self, plain: bytes) -> bytes:
        return _SEALED + self._ciphers[0].encrypt(plain) if self._ciphers else plain

    def reseal(self, stored: bytes) -> bytes | None:
        """The same value under the first key, or `None` if it is so already."""
        plain, cipher = self._unseal(stored)
        return None if cipher is next(iter(self._ciphers), None) else self.seal(plain)

    def decode(self, actor: str, stored: bytes) -> Call:
        head, _, body = self._unseal(stored)[0].partition(b"\n")
        if not head.startswith(_PLAIN):
            raise UnreadablePayload(
                "The stored arguments are damaged, or in the format of a newer release."
            )
        content_type = head[len(_PLAIN) :].decode(errors="replace")
        if not self._accepts(content_type):
            raise UnreadablePayload(
                f"The stored arguments are {quoted(content_type)}, which the app does not accept. "
                "Add it to accept_content if you trust the store."
            )
        try:
            document = _read(body, content_type)
            for kind, *path, last in document[4]:
                holder = document
                for step in path:
                    holder = holder[step]
                holder[last] = _RESTORE[kind](holder[last])
            return Call(actor, *document[:4])
        except Exception as error:
            raise UnreadablePayload(
                f"The stored arguments cannot be read as {quoted(content_type)} "
                f"({type(error).__name__}). They are damaged, or need a type that is gone."
            ) from None

    def _unseal(self, stored: bytes) -> tuple[bytes, "Fernet | None"]:
        if not stored.startswith(_SEALED):
            return stored, None
        if not self._ciphers:
            raise UnreadablePayload(
                "The stored arguments are encrypted. Set taskq_encryption_keys to their key."
            )
        from cryptography.fernet import InvalidToken

        for cipher in self._ciphers:
            try:
                return cipher.decrypt(stored[len(_SEALED) :]), cipher
            except InvalidToken:
                continue
        raise UnreadablePayload(
            "No key in taskq_encryption_keys decrypts the stored arguments. "
            "Add the key that they were stored under."
        )

    def _accepts(self, content_type: str) -> bool:
        if content_type == _JSON:
            return True
        types = serialization.registry.name_to_type
        return any(types.get(name, name) == content_type for name in self._app.conf.accept_content)

    def _serializer_of(self, call: Call) -> str:
        serializer = self._chosen(call.actor, call.options)
        if call.canvas and "serializer" not in call.options:
            # One body holds every member, and the other serializers take more than JSON does.
            chosen = (self._chosen(each["task"], each["options"]) for each in _members(call.canvas))
            serializer = next((name for name in chosen if name != "json"), serializer)
        types = serialization.registry.name_to_type
        if not isinstance(serializer, str) or serializer not in types:
            raise InvalidInput(
                f"The serializer {quoted(serializer)} of {quoted(call.actor)} is unknown."
                f"{nearest(str(serializer), types)} Choose from: {', '.join(types)}."
            )
        if not self._accepts(types[serializer]):
            raise InvalidInput(
                f"{quoted(call.actor)} uses the serializer {serializer!r}, which the app does not "
                "accept, so its arguments could not be read back. Add it to accept_content."
            )
        return serializer

    def _chosen(self, actor: str, options: Mapping[str, Any]) -> Any:
        return (
            options.get("serializer")
            or getattr(self._app.tasks.get(actor), "serializer", None)
            or self._app.conf.task_serializer
        )


class _Flattener:
    """Copies a call into plain lists and dicts, and marks what has to be restored."""

    def __init__(self, app: Celery, serializer: str) -> None:
        self._tasks = app.tasks
        self._is_pickle = serialization.registry.name_to_type[serializer] == _PICKLE
        self._marks: list[list[str | int]] = []

    def document(self, call: Call) -> list[Any]:
        args, kwargs = self._arguments(call.actor, call.args, call.kwargs)
        return [
            self._data(list(args), (0,)) if args else [],
            self._data(dict(kwargs), (1,)) if kwargs else {},
            self._options(call.options, (2,)) if call.options else {},
            self._member(call.canvas, (3,)) if call.canvas else None,
            self._marks,
        ]

    def _arguments(self, actor: str, args: Any, kwargs: Any) -> Any:
        dump_models = getattr(self._tasks.get(actor), "_dump_pydantic_arguments", None)
        return dump_models(args, kwargs) if dump_models and not self._is_pickle else (args, kwargs)

    def _data(self, value: Any, path: _Path) -> Any:
        kind = type(value)
        if kind is dict:
            # A serializer may rewrite other keys, and no path would lead through them.
            return {
                key: item
                if type(item) in _SCALARS or type(key) is not str
                else self._data(item, (*path, key))
                for key, item in value.items()
            }
        if self._is_pickle and kind in (set, frozenset):
            value = sorted(value, key=repr)  # a set's own order differs between processes
        elif kind is not list and kind is not tuple:
            return value
        items = [
            item if type(item) in _SCALARS else self._data(item, (*path, index))
            for index, item in enumerate(value)
        ]
        return items if kind is list else self._marked(kind.__name__, path, items)

    def _options(self, options: Mapping[str, Any], path: _Path) -> dict[str, Any]:
        return {
            name: (self._data if name in _CARRIED else self._option)(options[name], (*path, name))
            for name in sorted(options)
        }

    def _option(self, value: Any, path: _Path) -> Any:
        if type(value) in _SCALARS:
            return value
        if isinstance(value, datetime):
            return self._marked("datetime", path, value.isoformat())
        if isinstance(value, timedelta):
            return self._marked("timedelta", path, value.total_seconds())
        if isinstance(value, list):
            return [self._option(item, (*path, index)) for index, item in enumerate(value)]
        for entity, kind in _ENTITIES.items():
            if isinstance(value, entity):
                fields = {name: each for name, each in value.as_dict().items() if each is not None}
                if "bindings" in fields:
                    fields["bindings"] = sorted(fields["bindings"], key=repr)
                return self._marked(kind, path, self._options(fields, path))
        return self._data(value, path)

    def _member(self, member: Any, path: _Path) -> Any:
        """A signature of a canvas, or a list of them."""
        if member is None:
            return None
        if not isinstance(member, Mapping):
            return [self._member(each, (*path, index)) for index, each in enumerate(member)]
        args, kwargs = self._arguments(member["task"], member["args"], member["kwargs"])
        parts = _parts(member)
        return {
            **member,
            "args": self._data(args, (*path, "args")),
            "kwargs": {
                key: (self._member if key in parts else self._data)(value, (*path, "kwargs", key))
                for key, value in kwargs.items()
            },
            "options": self._options(member["options"], (*path, "options")),
        }

    def _marked(self, kind: str, path: _Path, value: Any) -> Any:
        self._marks.append([kind, *path])
        return value


def _parts(signature: Mapping[str, Any]) -> tuple[str, ...]:
    """The keyword arguments in which a chain, group or chord keeps its members."""
    is_canvas = signature.get("subtask_type") in ("chain", "group", "chord")
    return ("tasks", "header", "body") if is_canvas else ()


def _members(node: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(node, Mapping):
        yield node
        node = [node["kwargs"].get(part) for part in _parts(node)]
    for each in node or ():
        yield from _members(each)


def _write(value: object, serializer: str) -> tuple[str, bytes]:
    """Raises unless the value can also be read back."""
    content_type, _, body = serialization.dumps(value, serializer)
    body = body.encode() if isinstance(body, str) else body
    if content_type != _JSON or b'"__type__"' in body:
        _read(body, content_type)
    return content_type, body


def _read(body: bytes, content_type: str) -> Any:
    if serialization.registry._decoders[content_type] is kombu_json.loads:
        return _read_json(body.decode())[0]  # kombu's own builds a decoder at every call
    return serialization.loads(body, content_type, "binary", force=True)


def _unserialisable(actor: str, document: list[Any], serializer: str) -> InvalidInput:
    def fails(value: object) -> bool:
        try:
            _write(value, serializer)
        except Exception:
            return True
        return False

    args, kwargs, options, canvas, _ = document
    named = [(f"args[{index}]", value) for index, value in enumerate(args)]
    named += [(f"kwargs[{quoted(key)}]", value) for key, value in kwargs.items()]
    named += [(f"The option {quoted(key)}", value) for key, value in options.items()]
    named += [("The canvas", canvas)]
    place, culprit = next((each for each in named if fails(each[1])), ("The call", document))
    while isinstance(culprit, dict | list):
        inside = culprit.values() if isinstance(culprit, dict) else culprit
        if not (worse := [each for each in inside if fails(each)]):
            break
        culprit = worse[0]
    return InvalidInput(
        f"{place} of {quoted(actor)} holds a value of type {type(culprit).__name__}, which the "
        f"serializer {serializer!r} cannot carry. Pass plain data, such as an id, a list or a "
        "dict with text keys."
    )


def _cipher(number: int, key: str) -> "Fernet":
    try:
        from cryptography.fernet import Fernet
    except ImportError:
        raise ConfigurationError(
            "taskq_encryption_keys needs the package cryptography. "
            "Install this package with its extra 'encryption'."
        ) from None
    try:
        return Fernet(key)
    except ValueError:
        raise ConfigurationError(
            f"Key {number} of taskq_encryption_keys is not a Fernet key. "
            "Make one with cryptography.fernet.Fernet.generate_key()."
        ) from None
