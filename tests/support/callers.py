"""Every kind of connection that `connection=` takes."""

import contextlib
import importlib.util
import sqlite3
from urllib.parse import urlsplit

import asyncpg
import psycopg
import psycopg2
import psycopg2.extras
import pymysql
import sqlalchemy
from sqlalchemy import orm
from sqlalchemy.ext import asyncio as sqlalchemy_async

from tests.support.processes import missing
from tests.support.waiting import DEADLINE


def connect(url, *, autocommit=False, driver=None):
    """A blocking connection, whose rows are not tuples."""
    parts = urlsplit(url)
    if parts.scheme == "sqlite":
        level = None if autocommit else ""
        connection = sqlite3.connect(parts.path[1:], timeout=DEADLINE, isolation_level=level)
        connection.row_factory = lambda cursor, row: {"row": row}
    elif driver is psycopg2:
        connection = psycopg2.connect(url, cursor_factory=psycopg2.extras.RealDictCursor)
        connection.autocommit = autocommit
    elif parts.scheme == "postgresql":
        connection = psycopg.connect(url, autocommit=autocommit, row_factory=psycopg.rows.dict_row)
    else:
        driver = driver or pymysql
        where = {"host": parts.hostname, "port": parts.port, "database": parts.path[1:]}
        style = {"cursorclass": driver.cursors.DictCursor, "charset": "latin1"}
        connection = driver.connect(user="root", autocommit=autocommit, **where, **style)
    return connection


def for_sqlalchemy(url, driver):
    return url.replace("://", f"+{driver}://", 1)


# Each of these is an async context manager: one transaction, whose first statement is yet to come.


def blocking(driver=None, *, explicit=False):
    @contextlib.asynccontextmanager
    async def transaction(url):
        with contextlib.closing(connect(url, autocommit=explicit, driver=driver)) as connection:
            if explicit:
                connection.cursor().execute("BEGIN")
            yield connection
            connection.commit()

    return transaction


@contextlib.asynccontextmanager
async def async_psycopg(url):
    async with await psycopg.AsyncConnection.connect(url) as connection:
        yield connection


@contextlib.asynccontextmanager
async def pooled_asyncpg(url):
    async with (
        asyncpg.create_pool(url, min_size=1) as pool,
        pool.acquire() as connection,
        connection.transaction(),
    ):
        yield connection


def alchemy(driver, *, session):
    @contextlib.asynccontextmanager
    async def transaction(url):
        engine = sqlalchemy.create_engine(
            for_sqlalchemy(url, driver), poolclass=sqlalchemy.NullPool
        )
        with orm.Session(engine) if session else engine.connect() as connection:
            yield connection
            connection.commit()

    return transaction


def async_alchemy(driver, *, session):
    @contextlib.asynccontextmanager
    async def transaction(url):
        engine = sqlalchemy_async.create_async_engine(
            for_sqlalchemy(url, driver), poolclass=sqlalchemy.NullPool
        )
        async with sqlalchemy_async.AsyncSession(engine) if session else engine.connect() as one:
            yield one
            await one.commit()

    return transaction


def both_ways(make, *drivers):
    return {
        f"sqlalchemy-{make.__name__}-{driver}-{shape}": make(driver, session=shape == "session")
        for driver in drivers
        for shape in ("connection", "session")
    }


def callers_of(store_name):
    if store_name != "mysql":
        return _CALLERS[store_name]
    if not importlib.util.find_spec("MySQLdb"):  # It must be compiled, so `make test` lacks it.
        missing("mysqlclient")
    import MySQLdb.cursors

    return _CALLERS["mysql"] | {
        "mysqlclient": blocking(MySQLdb),
        "mysqlclient-begin": blocking(MySQLdb, explicit=True),
    }


_CALLERS = {
    "sqlite": {
        "sqlite3": blocking(),
        "sqlite3-begin": blocking(explicit=True),
        **both_ways(alchemy, "pysqlite"),
        **both_ways(async_alchemy, "aiosqlite"),
    },
    "postgres": {
        "psycopg": blocking(),
        "psycopg-begin": blocking(explicit=True),
        "psycopg2": blocking(psycopg2),
        "psycopg-async": async_psycopg,
        "asyncpg": pooled_asyncpg,
        **both_ways(alchemy, "psycopg", "psycopg2"),
        **both_ways(async_alchemy, "psycopg", "asyncpg"),
    },
    "mysql": {
        "pymysql": blocking(),
        "pymysql-begin": blocking(explicit=True),
        **both_ways(alchemy, "pymysql", "mysqldb"),
    },
}
