"""Orders expire unless they are paid in time. An order and its deadline commit together."""

from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Body, FastAPI, HTTPException
from models import DATABASE_URL, Base, Order
from pydantic import AwareDatetime
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from tasks import app, expire_order

from celery_taskq_beat import aio

engine = create_async_engine(DATABASE_URL)
sessions = async_sessionmaker(engine, expire_on_commit=False)

PayBy = Annotated[AwareDatetime, Body(embed=True)]


@asynccontextmanager
async def lifespan(_api: FastAPI):
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    yield
    await engine.dispose()


api = FastAPI(lifespan=lifespan)


@api.post("/orders", status_code=201)
async def place_order(pay_by: PayBy):
    async with sessions.begin() as session:
        order = Order()
        session.add(order)
        await session.flush()
        await set_deadline(session, order, pay_by)
    return shown(order)


@api.put("/orders/{order_id}/deadline")
async def move_deadline(order_id: int, pay_by: PayBy):
    async with sessions.begin() as session:
        order = await take_deadline(session, order_id)
        await set_deadline(session, order, pay_by)
    return shown(order)


@api.post("/orders/{order_id}/payment")
async def pay(order_id: int):
    async with sessions.begin() as session:
        order = await take_deadline(session, order_id)
        order.state = "paid"
    return shown(order)


@api.get("/orders/{order_id}")
async def read_order(order_id: int):
    async with sessions() as session:
        return shown(await find(session, order_id))


async def set_deadline(session: AsyncSession, order: Order, pay_by: AwareDatetime) -> None:
    await aio.schedule_once(
        expire_order, order.id, run_at=pay_by, run_key=f"expire:{order.id}", connection=session
    )


async def take_deadline(session: AsyncSession, order_id: int) -> Order:
    """Either this cancels the deadline or beat claims it, and never both."""
    order = await find(session, order_id, with_for_update=True)
    if not await aio.cancel_scheduled(f"expire:{order.id}", app=app, connection=session):
        raise HTTPException(409, "The order is paid, or its deadline has passed.")
    return order


async def find(session: AsyncSession, order_id: int, **options) -> Order:
    if order := await session.get(Order, order_id, **options):
        return order
    raise HTTPException(404, "There is no such order.")


def shown(order: Order) -> dict:
    return {"id": order.id, "state": order.state}
