"""The schema, and the queue's SQL. Every statement commits on its own, so no transaction is ever left open."""
