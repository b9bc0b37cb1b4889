"""The project's log, which does not reach pytest's handler by itself."""

from contextlib import contextmanager

from engine.logs import logger


@contextmanager
def captured(caplog):
    logger.addHandler(caplog.handler)
    try:
        yield caplog
    finally:
        logger.removeHandler(caplog.handler)
