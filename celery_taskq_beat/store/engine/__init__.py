"""How SQL reaches a database: connections, drivers, dialects and bulk writes."""
