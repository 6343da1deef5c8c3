"""All that leans on the internals of Celery's worker.

These modules use private names of Celery, kombu and billiard, and the rest of `worker` does not.
When a new Celery breaks the guard, look here and in `compat`.

startup       adds a step to the consumer, which turns the messages of fires aside
reception     makes requests of them, and passes the store's answers to Celery's thread
request       one message's way: claim, run, record, acknowledge
execution     the part of that which happens in the pool
waiting       messages that may not start yet
fast_path     claims on the event loop, in a flood
prefork       jobs in that pool: handing them out, and hearing from them without a broker
chord_poller  recognises Celery's own task that waits for a chord
"""
