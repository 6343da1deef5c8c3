"""Turns calls into the bytes that the store keeps, and back.

Rows outlive releases, so this format may gain versions and mark kinds, but never lose one.

    plain    b"1 " + content type + b"\\n" + body
    sealed   b"F " + the Fernet token of a plain value

The body is `[args, kwargs, options, canvas, marks]`, written by the task's Celery serializer. A
mark is `[kind, *path]`. It says that the value at that path of the body stands for one that the
serializer would lose or refuse, such as a tuple or a `Queue`. Inner marks come first.

Nothing is stored signed, since a signature would not outlast its certificate. For Celery's `auth`
serializer, the body is written by the one that it wraps. Releases up to 0.2.0 stored the signed
envelope, which is opened without a look at the signature.
"""

import base64
import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from celery import Celery
from kombu import serialization
from kombu.utils import json as kombu_json

from celery_taskq_beat import compat
from celery_taskq_beat.codec.marks import JSON, Flattener, is_larger_than, members, restore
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
_SIGNED = "application/data"
# kombu's own functions build an encoder or a decoder at every call.
_write_json = kombu_json.JSONEncoder().encode
_read_json = json.JSONDecoder(object_hook=kombu_json.object_hook).raw_decode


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
        self._check_size_and_depth(call)
        serializer = self._serializer_of(call)
        if self._accepts(serialization.registry.name_to_type[serializer]):
            return self._serialize(call, serializer)
        # An app may send what it does not accept, so plain data is kept as JSON until then.
        with suppress(InvalidInput):
            plain = self._serialize(call, "json")
            read = self.decode(call.actor, plain)
            if (
                repr((*read.args, read.kwargs)) == repr((*call.args, call.kwargs))
                and not call.canvas
            ):
                return plain
        raise InvalidInput(
            f"{quoted(call.actor)} uses the serializer {serializer!r}, which the app does not "
            "accept, so its arguments could not be read back. Add it to accept_content."
        )

    def _check_size_and_depth(self, call: Call) -> None:
        """Checks the size first: data that repeats or contains itself could hang a serializer."""
        try:
            if is_larger_than(call[1:], self._limit):
                raise self._too_large(call, f"over {self._limit:,}")
        except RecursionError:
            raise _too_deep(call) from None

    def _too_large(self, call: Call, size: str) -> InvalidInput:
        return InvalidInput(
            f"The arguments of {quoted(call.actor)} take {size} bytes, and the limit is "
            f"{self._limit:,}. Pass an id in place of the data, or raise taskq_max_payload_size."
        )

    def _serialize(self, call: Call, serializer: str) -> bytes:
        content_type = serialization.registry.name_to_type[serializer]
        try:
            document = Flattener(self._app, content_type).document(call)
        except RecursionError:
            raise _too_deep(call) from None
        try:
            body = _write(document, serializer)
        except Exception:
            raise _unserialisable(call.actor, document, serializer) from None
        if len(body) > self._limit:
            raise self._too_large(call, f"{len(body):,}")
        return b"%b%b\n%b" % (_PLAIN, content_type.encode(), body)

    def seal(self, plain: bytes) -> bytes:
        return _SEALED + self._ciphers[0].encrypt(plain) if self._ciphers else plain

    def reseal(self, stored: bytes) -> bytes | None:
        """The same value under the first key, or `None` if it is so already."""
        plain, cipher = self._unseal(stored)
        return None if cipher is next(iter(self._ciphers), None) else self.seal(plain)

    def unless_same(self, stored: bytes, new: bytes) -> bytes:
        """`new`, or `stored` if that holds the same. Equal values encrypt differently each time."""
        if self._ciphers and stored != new:
            with suppress(UnreadablePayload):
                if self._unseal(stored) == self._unseal(new):
                    return stored
        return new

    def decode(self, actor: str, stored: bytes) -> Call:
        head, _, body = self._unseal(stored)[0].partition(b"\n")
        if not head.startswith(_PLAIN):
            raise UnreadablePayload(
                "The stored arguments are damaged, or in the format of a newer release."
            )
        content_type = head[len(_PLAIN) :].decode(errors="replace")
        if content_type == _SIGNED:
            content_type, body = _without_signature(body)
        if not self._accepts(content_type):
            raise UnreadablePayload(
                f"The stored arguments are {quoted(content_type)}, which the app does not accept. "
                "Add it to accept_content if you trust the store."
            )
        try:
            return restore(actor, _read(body, content_type))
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
        if content_type == JSON:
            return True
        types = serialization.registry.name_to_type
        accepted = map(compat.unsigned_serializer, self._app.conf.accept_content)
        return any(types.get(name, name) == content_type for name in accepted)

    def _serializer_of(self, call: Call) -> str:
        serializer = self._chosen(call.actor, call.options)
        if call.canvas and "serializer" not in call.options:
            # One serializer must write every member. Prefer any over JSON, which takes least.
            chosen = (self._chosen(each["task"], each["options"]) for each in members(call.canvas))
            serializer = next((name for name in chosen if name != "json"), serializer)
        types = serialization.registry.name_to_type
        if not isinstance(serializer, str) or serializer not in types:
            raise InvalidInput(
                f"The serializer {quoted(serializer)} of {quoted(call.actor)} is unknown."
                f"{nearest(str(serializer), types)} Choose from: {', '.join(types)}."
            )
        return serializer

    def _chosen(self, actor: str, options: Mapping[str, Any]) -> Any:
        return compat.unsigned_serializer(
            options.get("serializer")
            or getattr(self._app.tasks.get(actor), "serializer", None)
            or self._app.conf.task_serializer
        )


def _without_signature(envelope: bytes) -> tuple[str, bytes]:
    """Opens a signed envelope. Other bodies with that content type are returned unchanged."""
    try:
        _signer, _signature, content_type, _, body = base64.b64decode(envelope).split(b"\0\1", 4)
        return content_type.decode(), body
    except ValueError:
        return _SIGNED, envelope


def _too_deep(call: Call) -> InvalidInput:
    return InvalidInput(
        f"The arguments of {quoted(call.actor)} contain themselves, or are nested too deeply. "
        "Pass flat data."
    )


def _write(value: object, serializer: str) -> bytes:
    """Raises unless the value can also be read back."""
    content_type, _, encode = compat.encoder_of(serializer)
    written = (_write_json if encode is kombu_json.dumps else encode)(value)
    body = written.encode() if isinstance(written, str) else bytes(written)
    if content_type != JSON or b'"__type__"' in body:
        _read(body, content_type)
    return body


def _read(body: bytes, content_type: str) -> Any:
    if compat.decoder_of(content_type) is kombu_json.loads:
        return _read_json(body.decode())[0]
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
