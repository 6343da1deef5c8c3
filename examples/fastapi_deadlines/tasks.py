import os

from celery import Celery
from models import DATABASE_URL, Order
from sqlalchemy import create_engine, update

app = Celery("deadlines", broker=os.environ.get("BROKER_URL", "redis://localhost:6379/0"))
app.conf.update(beat_scheduler="taskq", taskq_url=DATABASE_URL)

engine = create_engine(DATABASE_URL)


@app.task
def expire_order(order_id: int) -> None:
    with engine.begin() as connection:
        connection.execute(update(Order).where(Order.id == order_id).values(state="expired"))
