"""An engine's backend in a process of its own, behind ZMQ."""
