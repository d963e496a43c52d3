"""How jobs reach a store that is not at hand: through RabbitMQ, or from a local spool file."""
