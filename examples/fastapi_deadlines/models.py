import os

from sqlalchemy import String
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

# psycopg serves both the async service and the worker, so one URL does for all.
DATABASE_URL = os.environ.get("DATABASE_URL", "postgresql+psycopg:///deadlines")


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"

    id: Mapped[int] = mapped_column(primary_key=True)
    state: Mapped[str] = mapped_column(String(16), default="unpaid")
