"""Keeps the store of a one-node job on loopback. It has no authentication, and torch listens on every interface."""

from __future__ import annotations

import errno
import os
import sys

from ..core.notices import notices
from ..core.patching import patch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LOOPBACK = "127.0.0.1"
_PARAMETERS = ("host_name", "port", "world_size", "is_master")


def _listening_on_loopback(inner: Any) -> Any:
    def __init__(store: Any, /, *args: Any, **kwargs: Any) -> None:
        import socket

        named = {**dict(zip(_PARAMETERS, args)), **kwargs}
        # Any other store is the script's own, and may have members elsewhere.
        is_here = named.get("host_name") in (os.environ.get("MASTER_ADDR"), _LOOPBACK, "localhost")
        is_the_jobs = str(named.get("world_size")) == os.environ.get("LOCAL_WORLD_SIZE") and named.get("port")
        if not (is_here and is_the_jobs) or "master_listen_fd" in named:
            inner(store, *args, **kwargs)
            return
        args, kwargs = ((_LOOPBACK, *args[1:]), kwargs) if args else (args, {**kwargs, "host_name": _LOOPBACK})
        if named.get("is_master") and "master_listen_fd" not in inner.__doc__:
            notices.tell("this torch's store listens on every interface; upgrade torch to keep it on loopback")
        elif named.get("is_master"):
            try:
                kwargs["master_listen_fd"] = socket.create_server((_LOOPBACK, named["port"])).detach()
            except OSError as error:
                # torch then shares the server that this process has there, or raises its own error.
                if error.errno != errno.EADDRINUSE:
                    raise
            if "use_libuv" in inner.__doc__ and sys.modules["torch"].__version__ < "2.8":  # it compares by parts
                kwargs["use_libuv"] = False  # there only the older of torch's two servers takes a socket
        inner(store, *args, **kwargs)

    return __init__


def install() -> None:
    patch("gloo", "torch.distributed:TCPStore.__init__", _listening_on_loopback, optional=True)
