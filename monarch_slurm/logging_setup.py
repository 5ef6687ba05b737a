"""Sets up `logging` in the controller and the agents. It imports only the standard library."""

import logging


def configure_logging() -> None:
    """Sends this package's log records to stderr, each with its time and level.

    Call it after `ignore_output_errors`, because the handler keeps the stderr that it finds.
    """
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger = logging.getLogger(__package__)
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
    logger.propagate = False  # a library may give the root logger a handler of its own
