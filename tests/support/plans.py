"""Whether a statement reads through a large table, in a store of about `STORED` rows."""

from sqlalchemy import text

LARGE = ("taskq_schedules", "taskq_once", "taskq_fires")
STORED = 3000


def scans(connection, statement, parameters):
    kind = connection.dialect.name
    parameters = parameters[0] if isinstance(parameters, list) else parameters
    if kind == "mysql":  # Its plans call one probe of an index a scan, so reads are counted.
        before = _rows_read(connection)
        connection.exec_driver_sql(statement, parameters)
        return _rows_read(connection) - before > STORED / 10
    explain = "EXPLAIN QUERY PLAN" if kind == "sqlite" else "EXPLAIN"
    plan = connection.exec_driver_sql(f"{explain} {statement}", parameters).all()
    scan = "SCAN" if kind == "sqlite" else "Seq Scan on"
    return any(f"{scan} {table}" in row[-1] for table in LARGE for row in plan)


def _rows_read(connection):
    counters = connection.execute(text("SHOW SESSION STATUS LIKE 'Handler_read%'"))
    return sum(int(count) for _, count in counters)
