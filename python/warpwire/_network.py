from collections.abc import Sequence
from dataclasses import dataclass

from warpwire import _core
from warpwire._arguments import integer, text
from warpwire._errors import InvalidArgument


@dataclass(frozen=True, kw_only=True)
class NetworkOptions:
    """How a communicator uses the network. What is None comes from the variable that is named beside it.

    Args:
        connections: Which peers the network path may reach: "all", other "nodes", the "rail", or "none". The same on
            every rank. By default all, and a missing UCX is then an error only once the path is used.
            On a GPU, the path within one node needs "all" to be given. WARPWIRE_CONNECTIONS
        devices: The cards to choose from, such as "mlx5_0" or "eth0". A rank takes the one nearest to its GPU, and
            "eth0+eth1" is two interfaces that it uses together. WARPWIRE_NET_DEVICES
        service_level: 0 to 15. WARPWIRE_SERVICE_LEVEL
        traffic_class: 0 to 255. WARPWIRE_TRAFFIC_CLASS
        interface: For the rendezvous, the control connections, and data where there is no RDMA card. WARPWIRE_INTERFACE
        proxy_threads: The peers are dealt out among so many threads, by default 1. WARPWIRE_PROXY_THREADS
    """

    connections: str | None = None
    devices: Sequence[str] | None = None
    service_level: int | None = None
    traffic_class: int | None = None
    interface: str | None = None
    proxy_threads: int | None = None


def checked(options: NetworkOptions | None) -> _core.NetworkOptions:
    if options is None:
        options = NetworkOptions()
    if not isinstance(options, NetworkOptions):
        raise InvalidArgument(f"network={options!r} is not a NetworkOptions.")
    devices = () if options.devices is None else options.devices
    if isinstance(devices, str) or not isinstance(devices, Sequence):
        raise InvalidArgument(f"devices={devices!r} is not a list of names.")

    def number(name: str, value: int | None) -> int | None:
        return None if value is None else integer(name, value)

    return _core.NetworkOptions(
        None if options.connections is None else text("connections", options.connections),
        [text("a device", name) for name in devices],
        number("service_level", options.service_level),
        number("traffic_class", options.traffic_class),
        "" if options.interface is None else text("interface", options.interface),
        number("proxy_threads", options.proxy_threads),
    )
