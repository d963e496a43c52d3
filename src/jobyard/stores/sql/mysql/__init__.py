"""The dialect of MySQL 8 and MariaDB 10.6, for `mysql://` and `mariadb://`."""

from jobyard.stores.sql.mysql.store import MysqlStore

__all__ = ["MysqlStore"]
