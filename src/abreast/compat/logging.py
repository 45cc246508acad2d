"""`accelerate.logging`."""

import logging
from typing import Any

from abreast.compat.state import PartialState


class _Adapter(logging.LoggerAdapter[logging.Logger]):
    def log(  # type: ignore[override]
        self,
        level: int,
        msg: object,
        *args: Any,
        main_process_only: bool = True,
        in_order: bool = False,
        **kwargs: Any,
    ) -> None:
        state = PartialState()
        kwargs.setdefault("stacklevel", 2)
        if not in_order or main_process_only:
            if state.is_main_process or not main_process_only:
                super().log(level, msg, *args, **kwargs)
            return
        for index in range(state.num_processes):
            if index == state.process_index:
                super().log(level, msg, *args, **kwargs)
            state.wait_for_everyone()


def get_logger(name: str, log_level: str | None = None) -> _Adapter:
    """A logger that speaks on the main process, unless a call passes `main_process_only=False`."""
    logger = logging.getLogger(name)
    if log_level is not None:
        logger.setLevel(log_level.upper())
    return _Adapter(logger)
