"""FastAPI with async SQLAlchemy: an order and its job commit together, or not at all.

    pip install '.[server]' fastapi 'sqlalchemy[asyncio]' aiosqlite  # in a clone
    JOBYARD_TOKEN=secret uvicorn --factory examples.fastapi_app:create_app

POST {"item": "tea"} to /orders, and watch it ship at /jobs/. DATABASE_URL may name PostgreSQL
instead, as postgresql+asyncpg://user@host/database.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, HTTPException
from pydantic import BaseModel
from sqlalchemy import String
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from jobyard import App
from jobyard.server import create_app as create_dashboard

jobs = App()
sessions = async_sessionmaker(expire_on_commit=False)


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"

    item: Mapped[str] = mapped_column(String(100), primary_key=True)
    status: Mapped[str] = mapped_column(String(20), default="new")


class NewOrder(BaseModel):
    item: str


@jobs.task
async def ship(item: str) -> None:
    async with sessions.begin() as session:
        order = await session.get_one(Order, item)
        order.status = "shipped"


def create_app() -> FastAPI:
    url = os.environ.get("DATABASE_URL", "sqlite+aiosqlite:///shop.db")
    engine = create_async_engine(url)
    sessions.configure(bind=engine)
    jobs.configure(url)
    dashboard = create_dashboard(jobs, token=os.environ["JOBYARD_TOKEN"])

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with engine.begin() as connection:
            await connection.run_sync(Base.metadata.create_all)
        async with jobs.worker():  # Async tasks run on this event loop, and share its engine.
            yield
        dashboard.close()
        await engine.dispose()

    api = FastAPI(lifespan=lifespan)
    api.mount("/jobs", dashboard)

    @api.post("/orders", status_code=201)
    async def place_order(new: NewOrder) -> dict[str, str]:
        try:
            async with sessions.begin() as session:
                job = await ship.using(connection=session).aenqueue(new.item)
                session.add(Order(item=new.item))
        except IntegrityError:  # The job was rolled back with the order.
            raise HTTPException(409, "that item has been ordered already") from None
        return {"job": job.id}

    @api.get("/orders/{item}")
    async def read_order(item: str) -> dict[str, str]:
        async with sessions() as session:
            if order := await session.get(Order, item):
                return {"status": order.status}
        raise HTTPException(404, "there is no such order")

    return api
