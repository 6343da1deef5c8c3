"""`task_serializer = "auth"`: messages are signed when they are sent, and never in the store."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal

import celery
import pytest
from celery.exceptions import SecurityError
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from kombu import serialization
from kombu.exceptions import DecodeError

from celery_taskq_beat import UnreadablePayload, create_schedule, get_schedule, schedule_once
from celery_taskq_beat.codec import Codec
from celery_taskq_beat.model import Call
from celery_taskq_beat.publisher import Publisher
from celery_taskq_beat.settings import Settings
from celery_taskq_beat.testing import ManualBeat
from tests.support.publishing import add_job, outgoing, publish


@pytest.fixture
def renew(app, tmp_path, monkeypatch):
    """`renew()` gives the app a new key and certificate, and forgets the old ones."""
    if celery.__version__ == "5.4.0":
        pytest.skip("Celery 5.4.0's own setup_security fails on any certificate.")
    for name, value in vars(serialization.registry).items():
        if isinstance(value, dict | set):
            monkeypatch.setattr(serialization.registry, name, value.copy())
        else:
            monkeypatch.setattr(serialization.registry, name, value)
    app.conf.update(task_serializer="auth", accept_content=["auth"], result_expires=None)
    add_job(app)

    def renew(serializer="json"):
        key, now = rsa.generate_private_key(65537, 2048), datetime.now(UTC)
        name = x509.Name.from_rfc4514_string("CN=proj")
        certificate = x509.CertificateBuilder(
            name, name, key.public_key(), x509.random_serial_number(), now, now + timedelta(days=9)
        ).sign(key, hashes.SHA256())
        key_file, certificate_file = tmp_path / "key", tmp_path / "certificate.pem"
        key_file.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        certificate_file.write_bytes(certificate.public_bytes(Encoding.PEM))
        app.setup_security(
            key=key_file, cert=certificate_file, store=f"{tmp_path}/*.pem", serializer=serializer
        )

    return renew


@pytest.mark.parametrize(("serializer", "value"), [("json", Decimal("1.5")), ("pickle", {1j})])
def test_a_new_certificate_changes_nothing(app, renew, serializer, value):
    renew(serializer)
    app.conf.beat_schedule = {"declared": {"task": "job", "schedule": 60, "args": [value]}}
    with ManualBeat(app) as beat:
        create_schedule("job", 60, args=[value])
        schedule_once("job", value, run_in=60)
        beat.tick()
        declared = get_schedule("job", "declared").row
        renew(serializer)
        beat.restart()
        beat.tick()
        assert get_schedule("job", "declared").row == declared
        assert [task.args for task in beat.advance(seconds=60)] == [[value]] * 3


def test_the_message_is_signed_with_the_current_certificate(app, renew):
    renew()
    codec = Codec(app, Settings())
    stored = codec.encode(Call("job", [1], {}, {}))
    renew()
    publisher = Publisher(app)
    assert publish(publisher, outgoing()._replace(call=codec.decode("job", stored))).sent
    publisher.close()
    with app.connection() as connection:
        message = connection.default_channel.basic_get("celery")
    assert message.content_type == "application/data"
    assert serialization.loads(message.body, message.content_type, "utf-8", force=True)[0] == [1]


def as_0_2_0_stored(document):
    content_type, _, body = serialization.dumps(document, "auth")
    return f"1 {content_type}\n{body}".encode()


def test_what_was_stored_signed_opens_without_its_certificate(app, renew):
    renew()
    stored = as_0_2_0_stored([[[1, 2]], {"c": "é"}, {"priority": 3}, None, [["tuple", 0, 0]]])
    renew()
    with pytest.raises((SecurityError, DecodeError)):
        serialization.loads(stored.partition(b"\n")[2], "application/data", "utf-8", force=True)
    call = Codec(app, Settings()).decode("job", stored)
    assert call == Call("job", [(1, 2)], {"c": "é"}, {"priority": 3})


def test_an_envelope_does_not_let_in_a_serializer_that_the_app_refuses(app, renew):
    renew("pickle")
    stored = as_0_2_0_stored([[], {}, {}, None, []])
    renew("json")
    with pytest.raises(UnreadablePayload, match="does not accept"):
        Codec(app, Settings()).decode("job", stored)
