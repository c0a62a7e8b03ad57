"""How processes find and talk to each other: ZMQ messages, process groups and children."""
