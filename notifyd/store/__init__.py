"""All of notifyd's SQL. Every statement commits on its own, so no transaction is ever left open."""
