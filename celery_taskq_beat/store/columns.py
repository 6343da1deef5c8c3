"""Column types that mean the same on every database."""

from datetime import UTC, datetime
from typing import Any

from sqlalchemy import BigInteger, DateTime, Dialect, Integer, LargeBinary, MetaData, String, Text
from sqlalchemy.types import TypeDecorator, TypeEngine

MYSQL = ("mysql", "mariadb")

metadata = MetaData()

# SQLite only auto-increments a column that is spelled INTEGER.
RowId = BigInteger().with_variant(Integer(), "sqlite")


class Instant(TypeDecorator[datetime]):
    """UTC with microseconds, whatever the session's zone."""

    impl = DateTime
    cache_ok = True

    def load_dialect_impl(self, dialect: Dialect) -> TypeEngine[Any]:
        if dialect.name in MYSQL:
            from sqlalchemy.dialects.mysql import DATETIME

            return DATETIME(fsp=6)
        return DateTime(timezone=dialect.name == "postgresql")

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        if value is None or dialect.name == "postgresql":
            return value
        return value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        if value is None:
            return None
        return value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)


class Exact(TypeDecorator[str]):
    """Text that is compared byte for byte. MySQL would ignore case and trailing spaces."""

    impl = String
    cache_ok = True

    def __init__(self, length: int | None = 255) -> None:
        super().__init__(length)
        self.length = length

    def load_dialect_impl(self, dialect: Dialect) -> TypeEngine[Any]:
        collation = None
        if dialect.name in MYSQL:
            is_mariadb = getattr(dialect, "is_mariadb", False)
            collation = "utf8mb4_nopad_bin" if is_mariadb else "utf8mb4_0900_bin"
        return (String if self.length else Text)(self.length, collation=collation)


class FireId(TypeDecorator[str]):
    """A fire's id. Ids sort by time only under a bytewise collation, which is also the fastest."""

    impl = String
    cache_ok = True

    def load_dialect_impl(self, dialect: Dialect) -> TypeEngine[Any]:
        collations = {"postgresql": "C", **dict.fromkeys(MYSQL, "ascii_bin")}
        return String(36, collation=collations.get(dialect.name))


class Lines(TypeDecorator[tuple[str, ...]]):
    """Short strings, each between two line ends, so that SQL can look for a whole one."""

    impl = Exact(None)
    cache_ok = True

    @staticmethod
    def joined(value: tuple[str, ...] | None) -> str | None:
        return "\n".join(("", *value, "")) if value else None

    def process_bind_param(self, value: tuple[str, ...] | None, dialect: Dialect) -> str | None:
        return self.joined(value)

    def process_result_value(self, value: str | None, dialect: Dialect) -> tuple[str, ...]:
        return tuple(value.strip("\n").split("\n")) if value else ()


class Payload(TypeDecorator[bytes]):
    """Serialised arguments. MySQL's plain BLOB would stop at 64 KiB."""

    impl = LargeBinary
    cache_ok = True

    def load_dialect_impl(self, dialect: Dialect) -> TypeEngine[Any]:
        if dialect.name in MYSQL:
            from sqlalchemy.dialects.mysql import LONGBLOB

            return LONGBLOB()
        return LargeBinary()
